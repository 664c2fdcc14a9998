// Goes before a chain's links. The compiler would move all that they work out from a work-item's id
// to before the chain's loop, and run out of registers. It cannot move this.

static inline __attribute__((always_inline)) size_t own_id(void) {
    uint id;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
    return id % 1024;
}
#define get_local_id(axis) own_id()
