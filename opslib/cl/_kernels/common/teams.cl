// Splits a work-group into teams of TEAM work-items, each of which computes one result. To coalesce
// loads, members are adjacent if a result's elements are; otherwise the teams are interleaved.

#define TEAMS (GROUP / TEAM)
#define SPACING (MEMBERS_ADJOIN ? 1 : TEAMS)
#define MEMBER (MEMBERS_ADJOIN ? MOD(get_local_id(0), TEAM) : DIV(get_local_id(0), TEAMS))
#define TEAM_NUMBER (MEMBERS_ADJOIN ? DIV(get_local_id(0), TEAM) : MOD(get_local_id(0), TEAMS))
