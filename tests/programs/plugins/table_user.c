/* Passes a stream to a private table that gpusnap does not know. Tests give it the name of one of
 * NVIDIA's libraries. */
#include <cuda.h>

__attribute__((visibility("default"))) int use_stream(CUstream stream);

int use_stream(CUstream stream) {
    static const CUuuid id = {"simulated-table!"};
    const struct {
        size_t size;
        CUresult (*use_stream)(CUstream);
    } * table;
    CUresult status = cuGetExportTable((const void **)&table, &id);
    return (int)(status ? status : table->use_stream(stream));
}
