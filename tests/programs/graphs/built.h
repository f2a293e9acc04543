/* A graph with one node of each ordinary type, which the scenarios that update execs use too. */
#pragma once

#include "scene.h"

/* Where each is in the scene's nodes. */
enum {
    WAIT,
    KERNEL,
    SET,
    CHILD,
    TRANSFER,
    HOST,
    JOIN,
    RECORD
};

void build_every_type(struct scene *scene);
