#include "tools/snapctl/remote/address.h"

#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"

#define SECRET_LENGTH_MIN 4 /* hiding less would only garble the text */

struct parameter {
    const char *name, *value;
    size_t name_length, value_length;
};

/* Reads the ",NAME=VALUE" of a connection string that starts at *at, and moves past it. */
static bool next_parameter(const char **at, struct parameter *ret_parameter) {
    if (**at != ',')
        return false;
    const char *name = *at + 1, *end = name + strcspn(name, "=,:");
    const char *value = end + (*end == '=');
    *ret_parameter = (struct parameter){name, value, (size_t)(end - name), 0};
    bool is_quoted = *value == '"' || *value == '\'';
    for (end = value; is_quoted && *end == *value;) { /* a doubled quote stands for itself */
        end = strchrnul(end + 1, *value);
        end += *end != '\0';
    }
    *at = end + strcspn(end, ",:");
    ret_parameter->value_length = (size_t)(*at - value);
    return true;
}

static const char *first_parameter(const char *text) {
    const char *name = text + (*text == ':');
    return name + strcspn(name, ",:");
}

static char *without_parameters(const char *text) {
    const char *start = first_parameter(text), *end = start;
    for (struct parameter parameter; next_parameter(&end, &parameter);)
        continue;
    return text_format("%.*s%s", (int)(start - text), text, end);
}

static void pass_on(const char *variable, const char *value) {
    if (value && !setting_get(variable))
        (void)setenv(variable, value, 1);
}

/* Older rclones read AWS's keys but not its endpoint, and would go to Amazon instead. */
static int parse_s3(const char *path, struct remote_address *address) {
    if (!*path || *path == '/' || memchr(path, '@', strcspn(path, "/")))
        return fail(OUTCOME_USAGE, "type s3://BUCKET/PATH; the keys come from AWS's own settings");
    pass_on("RCLONE_S3_ENDPOINT", setting_get("AWS_ENDPOINT_URL_S3"));
    pass_on("RCLONE_S3_ENDPOINT", setting_get("AWS_ENDPOINT_URL"));
    pass_on("RCLONE_S3_REGION", setting_get("AWS_REGION"));
    pass_on("RCLONE_S3_REGION", setting_get("AWS_DEFAULT_REGION"));
    pass_on("RCLONE_S3_PROVIDER", setting_get("RCLONE_S3_ENDPOINT") ? "Other" : "AWS");
    address->target = text_format(":s3,env_auth=true:%s", path);
    address->name = text_format("s3://%s", path);
    return 0;
}

static int parse_folder(const char *text, struct remote_address *address) {
    char path[PATH_MAX];
    TRY(parse_path(text, path));
    *address = (struct remote_address){must(strdup(path)), must(strdup(path)), .is_folder = true};
    return 0;
}

int remote_address_parse(const char *text, struct remote_address *address) {
    text += strspn(text, " \t\r\n");
    const char *mark = text + strcspn(text, ":/");
    if (!*text)
        return fail(OUTCOME_USAGE, "the REMOTE is empty; name a folder, or rclone's NAME:PATH");
    if (strncasecmp(text, "s3://", strlen("s3://")) == 0)
        return parse_s3(text + strlen("s3://"), address);
    if (text_starts_with(text, "file:///"))
        return parse_folder(text + strlen("file://"), address);
    bool has_parameters = memchr(text, ',', (size_t)(mark - text)) && strchr(text, ':');
    if (*mark != ':' && !has_parameters)
        return parse_folder(text, address);
    if (!has_parameters && text_starts_with(mark, "://"))
        return fail(OUTCOME_USAGE,
                    "%.*s:// is not understood; set the storage up with `rclone config`, and type "
                    "NAME:BUCKET/PATH with the name that you gave it",
                    (int)(mark - text), text);
    address->target = must(strdup(text));
    address->name = without_parameters(text);
    return 0;
}

void remote_address_free(struct remote_address *address) {
    free(address->target);
    free(address->name);
}

static bool names_a_secret(const char *name, size_t length) {
    static const char *const signs[] = {"key", "secret", "pass", "token", "sas", "cred", "header"};
    AUTO_FREE char *whole = must(strndup(name, length));
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (strcasestr(whole, signs[i]))
            return true;
    return false;
}

/* Puts one star in place of so many bytes. */
static void mask(char *start, size_t length) {
    *start = '*';
    memmove(start + 1, start + length, strlen(start + length) + 1);
}

/* rclone escapes quotes and backslashes, so what lies between those goes piece by piece. */
static void hide(char *text, const char *secret, size_t length) {
    for (size_t at = 0, piece; at < length; at += piece + 1) {
        piece = MIN(strcspn(secret + at, "'\"\\"), length - at);
        for (char *found; piece >= SECRET_LENGTH_MIN &&
                          (found = memmem(text, strlen(text), secret + at, piece));)
            mask(found, piece);
    }
}

/* A URL may have a password before its host, and a signature in its query. */
static void hide_in_urls(char *text) {
    for (char *url = text; (url = strstr(url, "://"));) {
        url += strlen("://");
        char *at = memrchr(url, '@', strcspn(url, "/ \""));
        if (at && at > url)
            mask(url, (size_t)(at - url));
        char *query = url + strcspn(url, "? \"");
        if (*query == '?' && strcspn(query + 1, " \""))
            mask(query + 1, strcspn(query + 1, " \""));
    }
}

char *remote_address_censor(const struct remote_address *address, const char *text) {
    char *copy = must(strdup(text));
    const char *at = address->is_folder ? "" : first_parameter(address->target);
    for (struct parameter parameter; next_parameter(&at, &parameter);)
        if (names_a_secret(parameter.name, parameter.name_length))
            hide(copy, parameter.value, parameter.value_length);
    for (char **entry = environ; *entry; entry++) {
        const char *value = strchr(*entry, '=');
        if (value && names_a_secret(*entry, (size_t)(value - *entry)))
            hide(copy, value + 1, strlen(value + 1));
    }
    hide_in_urls(copy);
    return copy;
}
