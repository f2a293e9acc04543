/* Finds the cubins or the PTX that an image holds for a device. */
#pragma once

#include "common/module/image.h"

enum image_format {
    FORMAT_PTX,
    FORMAT_CUBIN,
    FORMAT_FATBIN,
};

/* `code` is a cubin or PTX, decompressed, and lives until the visitor returns. */
typedef int code_visitor(enum image_format format, const struct image_source *code, void *context);

/* Visits what the driver may pick from the image, and stops at the first failure. */
int image_visit_code(const struct image_source *source, unsigned capability, code_visitor *visit,
                     void *context);
