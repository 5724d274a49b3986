// A C program, whose C++ runtime arrives late and out of the global scope.
#include "check.h"

int main(void) {
    churn(1);
    void *library = dlopen("./liboperators.so", RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    int (*run)(void) = (int (*)(void))dlsym(library, "run_operators");
    CHECK(run && run() == 0 && dlclose(library) == 0);
    churn(2);
}
