/* libgpusnap works under unmodified programs, so none needs this header. */
#ifndef GPUSNAP_H
#define GPUSNAP_H

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". Looking it up with dlsym tells a program whether it runs
 * under the library. */
__attribute__((visibility("default"))) const char *gpusnap_version(void);

#ifdef __cplusplus
}
#endif

#endif
