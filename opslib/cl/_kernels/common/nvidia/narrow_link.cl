// Goes before a step that only the first work-items of a chain's group play. They meet alone.

#define barrier(fence) asm volatile("bar.sync 1, %0;" :: "n"(GROUP) : "memory")
