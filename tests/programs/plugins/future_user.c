/* Is linked to an entry point that cuda.h lacks. */
int cuFutureFeature(int *ret_value);
__attribute__((visibility("default"))) int call_future(int *ret_value);

int call_future(int *ret_value) {
    return cuFutureFeature(ret_value);
}
