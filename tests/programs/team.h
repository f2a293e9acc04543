/* The ends of a datagram socket that all members of a team inherit, for passing descriptors. */
#pragma once

#define TEAM_SENDING_END 10
#define TEAM_RECEIVING_END 11
