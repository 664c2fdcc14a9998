// The kernel of a chain; see cl/_chains.py. The pieces of a launch's steps are numbered in one row.
//
// Unless `drawing.cl` comes first, a single work-group plays them all. It then waits only at its own
// barriers, which is all that OpenCL promises to work.
//
// The script is SCRIPT_WORDS words, followed by the steps' params. The halves of its first word are
// the number of pieces, and how many of those are ever waited for. Then each step has an entry:
//
//   a word of two halves   where its pieces end; how many of the first must be done before them
//   a word                 bytes: its link, its words, its fetches, 0; a half: where its params are
//   a word for each tensor its offset times 256, plus the number of its buffer
//   two for each fetch     such a word for some weights; their bytes

#define MEET barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define LOW(word) ((uint)(word))
#define HIGH(word) ((uint)((word) >> 32))
#define BYTE(word, n) (LOW(word) >> 8 * (n) & 255)
#define ADDRESS(word) (buffers[BYTE(word, 0)] + ((word) >> 8))

#ifndef NEXT_PIECE
#define ENTER
#define FIRST_PIECE (MEET, 0)
#define AWAIT_PIECES(count) MEET
// PoCL 3.0 miscompiles the barriers in a real switch, and would make one if LINK were a variable.
#define SWITCH
#define CASE(number) if (LINK == number)
#define NEXT_PIECE (piece + 1)
#define LEAVE
#endif

#define LINK BYTE(entry[1], 0)
#define PLAYED (piece - first)
#define OWN_PARAMS ((__global const void *)((__global const char *)script + HIGH(entry[1])))
#define TENSOR(n) (__global void *)ADDRESS(entry[2 + (n)]), 0
#define PLAY(number, players, call) CASE(number) { \
    if (players == GROUP || get_local_id(0) < players) call; \
    MEET; \
}

__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void chain(__global uint *counters, __global const ulong *script, BUFFERS) {
    __local ulong2 room[ROOM_BYTES / 16] __attribute__((aligned(128)));
    __local ulong words[SCRIPT_WORDS];
    __global char *__local buffers[BUFFER_COUNT];
    __local uint drawn;
    ENTER;
    _Pragma("unroll") for (int n = 0; n < SCRIPT_WORDS; n += GROUP)
        if (n + get_local_id(0) < SCRIPT_WORDS) words[n + get_local_id(0)] = script[n + get_local_id(0)];
    if (get_local_id(0) == GROUP - 1) { KEEP_BUFFERS }

    __local const ulong *entry = words + 1;
    uint first = 0, piece = FIRST_PIECE;
    _Pragma("unroll 1") while (piece < LOW(words[0])) {
        _Pragma("unroll 1") for (; piece >= LOW(entry[0]); entry += BYTE(entry[1], 1)) first = LOW(entry[0]);
        AWAIT_PIECES(HIGH(entry[0]));
        SWITCH { PLAYS }
        piece = NEXT_PIECE;
    }
    LEAVE;
}
