// The kernel of a chain; see cl/_chains.py. The pieces of all its steps are numbered in one row.
//
// Unless `drawing.cl` comes first, a single work-group plays them all. It then waits only at its own
// barriers, which is all that OpenCL promises to work.

#ifndef NEXT_PIECE
#define FIRST_PIECE 0
#define NEXT_PIECE (barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE), piece + 1)
#define AWAIT_PIECES(count)
#define ENTER
#define LEAVE
#endif

#define GIVEN_OR(buffer, shared) ((__global void *)((buffer) ? (buffer) : (shared)))
#define PLAY(count, players, call) \
    _Pragma("unroll 1") while (piece < first + (uint)count) { \
        AWAIT_PIECES((uint)(count >> 32)); \
        if (players == GROUP || get_local_id(0) < players) call; \
        piece = NEXT_PIECE; \
    } \
    first += count;

__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(__global uint *counters, PARAMETERS) {
    __local ulong2 room[ROOM_BYTES / 16] __attribute__((aligned(128)));
    __local uint drawn;
    ENTER;
    uint first = 0, piece = FIRST_PIECE;
    PLAYS
    LEAVE;
}
