/* Questions about an address. The driver sees the arena as VMM memory, so its answers are changed
 * to those that it gives for memory from cuMemAlloc. */
#include "hooks.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/host_vmm.h"
#include "shim/objects/memory/pinned.h"
#include "shim/objects/memory/vmm.h"

/* Stands for a part of the arena that is not allocated, which the driver may have mapped. */
#define NO_MEMORY ((CUdeviceptr)4096)

struct subject {
    CUdeviceptr given, asked; /* by the program; of the driver */
    bool in_arena;
    struct allocation_view allocation;
};

static struct subject subject_of(CUdeviceptr address) {
    struct subject subject = {.given = address, .asked = to_driver_address(address)};
    if (arena_holds(address)) {
        subject.in_arena = allocation_find(address, &subject.allocation);
        subject.asked = subject.in_arena ? address : NO_MEMORY;
    }
    return subject;
}

static void correct_for_arena(const struct allocation_view *allocation,
                              CUpointer_attribute attribute, void *answer) {
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)answer = allocation->context;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)answer = allocation->start;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)answer = allocation->size;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *(unsigned long long *)answer = allocation->id;
        break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        *(unsigned *)answer = allocation->sync_memops;
        break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        *(unsigned *)answer = CU_MEM_HANDLE_TYPE_NONE;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *(CUmemoryPool *)answer = allocation->pool;
        break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(bool *)answer = !allocation->pool && !allocation->is_imported;
        break;
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        if (allocation->pool || allocation->is_imported)
            *(bool *)answer = false;
        break;
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
        if (allocation->pool) /* one that asks for it is left to the driver */
            *(bool *)answer = false;
        break;
    default:
        break;
    }
}

static void correct(const struct subject *subject, CUpointer_attribute attribute, void *answer) {
    bool is_start = attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR;
    struct record pinned;
    if (subject->in_arena) {
        correct_for_arena(&subject->allocation, attribute, answer);
    } else if ((is_start || attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE) &&
               arena_holds_pinned(subject->given) && pinned_find_small(subject->given, &pinned)) {
        *(uint64_t *)answer = is_start ? pinned.handle : pinned.memory.size;
    } else if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT ||
               attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
        *(CUcontext *)answer = to_program(*(CUcontext *)answer);
    } else if (is_start) {
        if (subject->asked != NO_MEMORY && subject->asked != subject->given)
            *(CUdeviceptr *)answer += subject->given - subject->asked;
    } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ||
               attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER) {
        if (*(CUdeviceptr *)answer == subject->asked)
            *(CUdeviceptr *)answer = subject->given;
    } else if (attribute == CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE) {
        if (mapping_lacks(subject->given, PHYSICAL_DECOMPRESS)) /* a resume makes it a region's */
            *(bool *)answer = false;
    }
}

CUresult hook_cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    struct subject subject = subject_of(ptr);
    CUresult status = driver.cuPointerGetAttribute(data, attribute, subject.asked);
    if (status == CUDA_SUCCESS)
        correct(&subject, attribute, data);
    return status;
}

CUresult hook_cuPointerGetAttributes(unsigned int numAttributes, CUpointer_attribute *attributes,
                                     void **data, CUdeviceptr ptr) {
    struct subject subject = subject_of(ptr);
    CUresult status = driver.cuPointerGetAttributes(numAttributes, attributes, data, subject.asked);
    for (unsigned i = 0; status == CUDA_SUCCESS && i < numAttributes; i++)
        if (data[i])
            correct(&subject, attributes[i], data[i]);
    return status;
}

/* The driver rejects SYNC_MEMOPS on VMM memory. Programs that use RDMA rely on what it does, which
 * the flag of that name does for a whole context. */
static void synchronise_memory_operations(CUcontext context) {
    unsigned flags = 0;
    if (!driver.cuCtxSetFlags || driver.cuCtxPushCurrent_v2(to_driver(context)) != CUDA_SUCCESS)
        return;
    if (driver.cuCtxGetFlags(&flags) == CUDA_SUCCESS && !(flags & CU_CTX_SYNC_MEMOPS))
        (void)driver.cuCtxSetFlags((flags & ~(unsigned)CU_CTX_MAP_HOST) | CU_CTX_SYNC_MEMOPS);
    (void)driver.cuCtxPopCurrent_v2(&context);
}

CUresult hook_cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                                    CUdeviceptr ptr) {
    struct subject subject = subject_of(ptr);
    if (!subject.in_arena || !value || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return driver.cuPointerSetAttribute(value, attribute, subject.asked);
    bool on = *(const unsigned *)value != 0;
    allocation_set_sync_memops(ptr, on);
    if (on && subject.allocation.context)
        synchronise_memory_operations(subject.allocation.context);
    return CUDA_SUCCESS;
}

CUresult hook_cuMemGetAddressRange_v2(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr) {
    if (host_vmm_find(dptr, pbase, psize))
        return CUDA_SUCCESS;
    struct subject subject = subject_of(dptr);
    CUresult status = driver.cuMemGetAddressRange_v2(pbase, psize, subject.asked);
    if (status == CUDA_SUCCESS && pbase)
        correct(&subject, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, pbase);
    if (status == CUDA_SUCCESS && psize)
        correct(&subject, CU_POINTER_ATTRIBUTE_RANGE_SIZE, psize);
    return status;
}
