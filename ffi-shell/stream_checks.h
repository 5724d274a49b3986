// An aclrtStream is a `void *`, which C would pass for a `const couloir_stream *` without a word. These macros make that an
// error, as it is in C++. The conditional has the struct's type only for a pointer to one, and for NULL. A call that seems to
// have too many arguments, because of a compound literal, finds no macro for that number and goes unchecked.
#if !defined(__cplusplus) && !defined(COULOIR_NO_STD)
#define COULOIR_NEEDS_A_couloir_stream(pointer) sizeof((1 ? (pointer) : (const couloir_stream *)0)->handle)
#define COULOIR_CHECKED_(call, ...) \
    ((void)(COULOIR_SECOND_(COULOIR_JOIN_(COULOIR_##call##_, COULOIR_COUNT_(__VA_ARGS__))(__VA_ARGS__), 0, ~)), (call)(__VA_ARGS__))
#define COULOIR_COUNT_(...) COULOIR_17TH_(__VA_ARGS__, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, ~)
#define COULOIR_17TH_(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, count, ...) count
#define COULOIR_JOIN_(left, right) COULOIR_JOIN_NOW_(left, right)
#define COULOIR_JOIN_NOW_(left, right) left##right
#define COULOIR_SECOND_(...) COULOIR_SECOND_NOW_(__VA_ARGS__)
#define COULOIR_SECOND_NOW_(first, second, ...) second
#endif
