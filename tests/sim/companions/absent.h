/* Ways to define a function that a framework links to and the simulator does not have. None reads its
 * arguments, so none needs the vendor's types. */
#include "couloir_sim.h"

/* Returns an error code. */
#define FAILS(name) \
    int name(void) { return couloirSimRefuse(#name); }

/* Returns nothing, a null pointer or a count of zero. */
#define GIVES_NOTHING(name) \
    void *name(void) { return NULL; }
