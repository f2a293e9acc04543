#include "tools/snapctl/fit/verdict.h"

#include "tools/snapctl/fit/files.h"
#include "tools/snapctl/fit/gpus.h"
#include "tools/snapctl/fit/host.h"
#include "tools/snapctl/print/output.h"
#include "tools/snapctl/stored/dossier.h"

int verdict_on_host(struct snapshot *snapshot, const char *device, bool warns) {
    AUTO_JSON json_t *dossier = NULL;
    struct placement placement;
    TRY(dossier_load(snapshot, &dossier));
    TRY(host_check(snapshot_info(snapshot), dossier));
    TRY(gpus_place(dossier, device, &placement));
    if (warns && *placement.caveat)
        print_warning("%s", placement.caveat);
    return files_check(json_object_get(dossier, "files"));
}

int verdict_on_release(const struct snapshot_info *info, const char *release) {
    if (strcmp(info->driver_release, release) == 0)
        return 0;
    return fail(OUTCOME_REFUSED, "it needs driver %s, so %s would strand it",
                *info->driver_release ? info->driver_release : "the one that it was dumped under",
                release);
}
