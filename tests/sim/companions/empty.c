/* A library that only has to exist. With no function it would have no unwind table, and PyTorch warns of that. */
void couloirSimEmpty(void) {}
