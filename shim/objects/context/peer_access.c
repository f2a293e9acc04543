/* Peer access. It does not cover VMM mappings, so the arena's regions need a grant each. */
#include "hooks.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/context/context.h"
#include "shim/objects/memory/arena.h"

static CUresult allow(const struct object *reader, const struct object *holder) {
    return arena_allow_peer((CUdevice)holder->record.context.device,
                            (CUdevice)reader->record.context.device);
}

CUresult hook_cuCtxEnablePeerAccess(CUcontext peerContext, unsigned int Flags) {
    CUresult status = driver.cuCtxEnablePeerAccess(to_driver(peerContext), Flags);
    struct object *reader = status ? NULL : context_of_new_object("cuCtxEnablePeerAccess");
    struct object *holder = object_find_typed(peerContext, RECORD_CONTEXT);
    if (!reader || !holder)
        return status;
    object_add(&(struct object){.record.type = RECORD_PEER, .owner = reader, .source = holder});
    return allow(reader, holder);
}

struct search {
    const struct object *reader, *holder;
    struct object *found;
};

static void match(struct object *object, void *context) {
    struct search *search = context;
    if (object->record.type == RECORD_PEER && object->owner == search->reader &&
        object->source == search->holder)
        search->found = object;
}

void note_cuCtxDisablePeerAccess(CUcontext peerContext) {
    struct search search = {context_current(), object_find(peerContext), NULL};
    objects_visit(match, &search);
    object_remove(search.found);
}

static int replay_peer(struct object *peer) {
    TRY(DRIVER_CALL(cuCtxEnablePeerAccess, peer->source->real, 0));
    return driver_check(allow(peer->owner, peer->source), "cuMemSetAccess");
}

const struct kind peer_kind = {.replay = replay_peer};
