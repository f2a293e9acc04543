/* A name that looks like the driver's, and that two libraries export. */
#pragma once

__attribute__((visibility("default"))) int cudnnCreate(void *library);
