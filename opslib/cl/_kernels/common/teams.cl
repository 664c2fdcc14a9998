// A work-group as teams of TEAM work-items, each team with one result to find. If the elements
// of one result are neighbours in memory, so are a team's members; otherwise the teams are.

#define TEAMS (GROUP / TEAM)
#define SPACING (MEMBERS_ADJOIN ? 1 : TEAMS)
#define MEMBER (MEMBERS_ADJOIN ? MOD(get_local_id(0), TEAM) : DIV(get_local_id(0), TEAMS))
#define TEAM_NUMBER (MEMBERS_ADJOIN ? DIV(get_local_id(0), TEAM) : MOD(get_local_id(0), TEAMS))
