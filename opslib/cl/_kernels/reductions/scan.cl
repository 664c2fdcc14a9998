// A team sums up to SHARE elements of a line, which are INNER apart, EACH per member and round.
// It stores their total in totals, or else the running sums in dst, which may be src. Those begin
// at the part's entry in starts, if there is one.

#define ADD(a, b) add(params, a, b)
#define PLACE(at) (start + (REVERSE ? LENGTH - 1 - (at) : (at)) * INNER)

KERNEL {
    OPEN_TENSORS
    __local load_t shared[GROUP];
    const int me = get_local_id(0);
    const index_t number = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const index_t line = MOD(number, LINES), part = DIV(number, LINES);
    const index_t end = part < PARTS ? min((part + 1) * SHARE, LENGTH) : 0;
    const index_t start = DIV(line, INNER) * LENGTH * INNER + MOD(line, INNER);

    load_t carried = 0;
#ifdef HAS_starts
    if (end) carried = starts[line * PARTS + part];
#endif
    for (index_t done = 0; done < SHARE; done += EACH * TEAM) {
        const index_t first = end ? part * SHARE + done + member * EACH : 0;
        load_t own[EACH + 1] = {0};
        UNROLLED(i, EACH)
            own[i + 1] = ADD(own[i], first + i < end ? load(params, src[PLACE(first + i)]) : 0);
#ifdef HAS_totals
        carried = ADD(carried, own[EACH]);
#else
        shared[me] = own[EACH];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int reach = 1; reach < TEAM; reach *= 2) {
            const load_t earlier = member >= reach ? shared[me - reach * SPACING] : 0;
            barrier(CLK_LOCAL_MEM_FENCE);
            shared[me] = ADD(shared[me], earlier);
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        const load_t before = ADD(carried, member ? shared[me - SPACING] : 0);
        carried = ADD(carried, shared[me + (TEAM - 1 - member) * SPACING]);
        UNROLLED(i, EACH) if (first + i < end)
            dst[PLACE(first + i)] = store(params, ADD(before, EXCLUSIVE ? own[i] : own[i + 1]));
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
    }
#ifdef HAS_totals
    TEAM_FOLD(carried, shared, member, TEAM, SPACING, ADD);
    if (end && member == 0) totals[line * PARTS + part] = carried;
#endif
}
