/* Finds the criu program, and judges whether it can be used. */
#pragma once

#include <stdbool.h>

/* Refuses a criu that is missing or too old, and then a caller without the privilege to use it,
 * each with the remedy. Gives the version even then, or "" if there is none. */
int criu_probe(char ret_version[32]);

/* The second half of that, which starts no process. */
int criu_check_privilege(void);

/* Says that this process dumps and restores through an agent, and so needs no CRIU of its own. */
void criu_leave_to_agent(void);
bool criu_is_agents(void);

/* What a restore takes beside that. */
int criu_check_restoring(bool has_other_users);

bool criu_has_capability(unsigned number);

/* GPUSNAP_CRIU, or else "criu", as the path of a program that exists. The caller frees it. */
int criu_find(char **ret_path);
