/* Builds the graph that a plan describes. The gate is closed. */
#pragma once

#include "shim/graphs/plan.h"
#include "shim/objects/aliases.h"

/* Sets `twin` in the plan and its nodes. The caller destroys the graph. Fails with a phrase. */
int twin_build(struct plan *plan);
void twin_destroy(struct plan *plan);

/* Puts the addresses that the program has for globals in place of their present ones, and shows
 * that the plan can be built. */
int twin_rehearse(struct plan *plan, const struct alias_table *aliases_by_real);

/* Does again to an instantiated twin what the program did to the node. With no `exec`, only shows
 * that the driver would still accept it. */
int twin_change(CUgraphExec exec, const struct node *node);
