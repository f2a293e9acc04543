/* Graphs that the program holds. It may edit them at any time, so each is read only when the
 * program has been stopped. Their nodes become objects only then, for their handles' sake. */
#pragma once

#include "shim/objects/graphs/rebuild.h"
#include "shim/objects/graphs/references.h"
#include "shim/objects/graphs/user_objects.h"

/* Logs a graph that the driver has made. May return NULL. */
struct object *graph_created(CUgraph real);

/* What the graph keeps alive, or NULL. */
struct user_objects *graph_user_objects(CUgraph handle);

/* Those of the graph, or of the one that it is a part of. NULL if that is not known. */
struct references *graph_references(CUgraph handle);

/* description_read() by the program's handle, unless the graph may not be read. */
int graph_read(CUgraph handle, CUcontext context, struct description **ret_description);

/* For when a module, a library or an event has ended. */
void graphs_note_ended(struct object *object);

/* For when a context has ended, after which the driver cannot safely read a graph. */
void graphs_outlive_context(void);

/* The rest is for the engine. */

/* Reads it, and shows that it can be built again. Fails with a phrase. */
int graph_try_rebuild(struct object *graph, CUcontext context);

int graph_tear_down(struct object *graph);
