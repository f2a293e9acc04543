#include "tools/snapctl/process/host.h"

#include <cpuid.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/snapshot/metadata.h"

enum {
    EAX,
    EBX,
    ECX,
    EDX
};

#define LEAF_XSAVE 0xd
#define LEAF_MODEL 0x80000002 /* and the next two */

/* The instructions that programs use, by their bits in CPUID. Hints and the kernel's own features
 * are left out, since they differ between hosts that run the same code. */
static const struct feature_word {
    unsigned leaf, subleaf, reg;
    const char *names[32];
} feature_words[] = {
    /* clang-format off */
    {1, 0, ECX, {[0] = "sse3", [1] = "pclmulqdq", [9] = "ssse3", [12] = "fma", [13] = "cx16",
                 [19] = "sse4_1", [20] = "sse4_2", [22] = "movbe", [23] = "popcnt", [25] = "aes",
                 [27] = "osxsave", [28] = "avx", [29] = "f16c", [30] = "rdrand"}},
    {7, 0, EBX, {[0] = "fsgsbase", [3] = "bmi1", [5] = "avx2", [8] = "bmi2", [11] = "rtm",
                 [16] = "avx512f", [17] = "avx512dq", [18] = "rdseed", [19] = "adx",
                 [21] = "avx512ifma", [23] = "clflushopt", [24] = "clwb", [26] = "avx512pf",
                 [27] = "avx512er", [28] = "avx512cd", [29] = "sha_ni", [30] = "avx512bw",
                 [31] = "avx512vl"}},
    {7, 0, ECX, {[1] = "avx512vbmi", [4] = "ospke", [5] = "waitpkg", [6] = "avx512_vbmi2",
                 [8] = "gfni", [9] = "vaes", [10] = "vpclmulqdq", [11] = "avx512_vnni",
                 [12] = "avx512_bitalg", [14] = "avx512_vpopcntdq", [22] = "rdpid",
                 [27] = "movdiri", [28] = "movdir64b"}},
    {7, 0, EDX, {[8] = "avx512_vp2intersect", [14] = "serialize", [22] = "amx_bf16",
                 [23] = "avx512_fp16", [24] = "amx_tile", [25] = "amx_int8"}},
    {7, 1, EAX, {[0] = "sha512", [1] = "sm3", [2] = "sm4", [4] = "avx_vnni", [5] = "avx512_bf16",
                 [7] = "cmpccxadd", [21] = "amx_fp16", [23] = "avx_ifma"}},
    {7, 1, EDX, {[4] = "avx_vnni_int8", [5] = "avx_ne_convert", [8] = "amx_complex",
                 [10] = "avx_vnni_int16", [19] = "avx10", [21] = "apx"}},
    {LEAF_XSAVE, 1, EAX, {[0] = "xsaveopt", [1] = "xsavec", [2] = "xgetbv1"}},
    {0x80000001, 0, ECX, {[0] = "lahf_lm", [5] = "lzcnt", [6] = "sse4a", [8] = "prefetchw",
                          [11] = "xop", [16] = "fma4", [21] = "tbm"}},
    {0x80000001, 0, EDX, {[27] = "rdtscp"}},
    /* clang-format on */
};

/* All zeros if the CPU has no such leaf. */
struct leaf {
    unsigned regs[4];
};

static struct leaf leaf_read(unsigned number, unsigned subleaf) {
    struct leaf leaf = {0};
    (void)__get_cpuid_count(number, subleaf, &leaf.regs[EAX], &leaf.regs[EBX], &leaf.regs[ECX],
                            &leaf.regs[EDX]);
    return leaf;
}

static json_t *read_model(void) {
    struct leaf text[4] = {0}; /* the last ends the string */
    for (unsigned i = 0; i < 3; i++)
        text[i] = leaf_read(LEAF_MODEL + i, 0);
    char *model = (char *)text + strspn((char *)text, " ");
    for (size_t length = strlen(model); length && model[length - 1] == ' ';)
        model[--length] = 0;
    return json_text(*model ? model : "an unnamed CPU");
}

static json_t *read_features(void) {
    json_t *features = json_array();
    for (size_t i = 0; i < COUNT_OF(feature_words); i++) {
        const struct feature_word *word = &feature_words[i];
        unsigned bits = leaf_read(word->leaf, word->subleaf).regs[word->reg];
        for (unsigned bit = 0; bit < COUNT_OF(word->names); bit++)
            if (word->names[bit] && bits >> bit & 1)
                json_add(features, json_string(word->names[bit]));
    }
    return features;
}

/* The sets of registers that the kernel has turned on, and the bytes that XSAVE takes for them. */
static json_t *read_xsave_layout(void) {
    if (!(leaf_read(1, 0).regs[ECX] & bit_OSXSAVE))
        return json_string("none");
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return json_sprintf("%#llx in %u bytes", (unsigned long long)high << 32 | low,
                        leaf_read(LEAF_XSAVE, 0).regs[EBX]);
}

json_t *host_describe_cpu(void) {
    return must(json_pack("{sososo}", "model", read_model(), "features", read_features(), "xsave",
                          read_xsave_layout()));
}

struct cpu {
    const char *model, *xsave;
    json_t *features;
};

static int cpu_from_json(const json_t *json, struct cpu *ret_cpu) {
    return metadata_unpack(json, "its CPU", "{ss so ss}", "model", &ret_cpu->model, "features",
                           &ret_cpu->features, "xsave", &ret_cpu->xsave);
}

static bool cpu_has(const struct cpu *cpu, const json_t *feature) {
    for (size_t i = 0; i < json_array_size(cpu->features); i++)
        if (json_equal(json_array_get(cpu->features, i), feature))
            return true;
    return false;
}

/* Libraries choose their code by the CPU once, at start-up, and a copy keeps that choice. */
int host_check_cpu(const json_t *description) {
    AUTO_JSON json_t *own = host_describe_cpu();
    struct cpu old, new;
    TRY(cpu_from_json(description, &old));
    TRY(cpu_from_json(own, &new));

    char lacking[FAILURE_TEXT_MAX / 2] = "";
    for (size_t i = 0; i < json_array_size(old.features); i++) {
        const json_t *feature = json_array_get(old.features, i);
        size_t length = strlen(lacking);
        if (json_is_string(feature) && !cpu_has(&new, feature))
            (void)snprintf(lacking + length, sizeof lacking - length, "%s%s", length ? ", " : "",
                           json_string_value(feature));
    }
    if (*lacking)
        return fail(OUTCOME_REFUSED,
                    "it was dumped on %s; this host's CPU, %s, lacks %s; dump the program again on "
                    "this host",
                    old.model, new.model, lacking);
    if (strcmp(old.xsave, new.xsave) != 0)
        return fail(OUTCOME_REFUSED,
                    "it was dumped on %s, whose XSAVE layout is %s; that of this host's CPU, %s, "
                    "is %s",
                    old.model, old.xsave, new.model, new.xsave);
    return 0;
}

int host_dump(json_t *metadata) {
    struct gpus gpus;
    TRY(gpus_read(&gpus));
    json_put(metadata, "host",
             json_pack("{so so}", "cpu", host_describe_cpu(), "gpus", gpus_json(&gpus)));
    return 0;
}

static const char *or_unknown(const char *release) {
    return *release ? release : "of unknown release";
}

/* The image holds the driver's library half run, which only the very same kernel module takes. */
int host_check_driver(const struct snapshot_info *info) {
    int version;
    if (driver_open() < 0 || DRIVER_CALL(cuDriverGetVersion, &version) < 0)
        return fail(OUTCOME_REFUSED, "%s", failure_text());
    char release[sizeof info->driver_release];
    driver_release(release);
    /* Where a release is unknown, the comparison of the library's file decides. */
    bool differs = *release && *info->driver_release && strcmp(release, info->driver_release);
    if (!differs && (unsigned)version == info->driver_version)
        return 0;
    return fail(OUTCOME_REFUSED,
                "it was dumped under driver %s (CUDA %s), and needs that very one; this host has "
                "driver %s (CUDA %s); dump the program again on this host",
                or_unknown(info->driver_release), cuda_version_text(info->driver_version).text,
                or_unknown(release), cuda_version_text((unsigned)version).text);
}

void host_check(const struct snapshot_info *info, const json_t *metadata, struct causes *causes) {
    causes_add(causes, host_check_driver(info));
    causes_add(causes, host_check_cpu(json_object_get(json_object_get(metadata, "host"), "cpu")));
}
