#include "shim/objects/memory/peer_copy.h"

#include "shim/objects/memory/allocation.h"

static const struct object *context_at(CUdeviceptr address, size_t size) {
    struct allocation_view view;
    bool is_whole = allocation_find(address, &view) && size <= view.start + view.size - address;
    return is_whole && !view.is_imported ? object_find(view.context) : NULL;
}

bool peer_copy(CUdeviceptr to, CUdeviceptr from, size_t size, const CUstream *stream,
               CUresult *ret_status) {
    const struct object *target = arena_spans_gpus() ? context_at(to, size) : NULL;
    const struct object *source = target ? context_at(from, size) : NULL;
    if (!source || arena_has_peer_access((CUdevice)target->record.context.device,
                                         (CUdevice)source->record.context.device))
        return false;
    *ret_status =
        stream ? driver.cuMemcpyPeerAsync(to, target->real, from, source->real, size, *stream)
               : driver.cuMemcpyPeer(to, target->real, from, source->real, size);
    return true;
}
