/* An LD_PRELOAD library that makes file operations on "audit.jsonl" hang or fail.
 * A fault is active while a file of its name exists in the directory $DISK_FAULTS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_active(const char *fault) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("DISK_FAULTS"), fault);
    return access(path, F_OK) == 0;
}

static void block_while_active(const char *fault) {
    while (is_active(fault)) usleep(10000);
}

static int is_audit_path(const char *path) { return path && strstr(path, "audit.jsonl"); }

static int is_audit_descriptor(int descriptor) {
    char link[64], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && is_audit_path(path);
}

/* As after a writeback error on Linux: what was not synced is gone, and the next fdatasync does not report it. */
static void drop_unsynced_bytes(int descriptor, off_t start, off_t end) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    int positional = REAL(open64)(link, O_WRONLY);
    void *zeros = calloc(end - start + 1, 1);
    if (pwrite(positional, zeros, end - start, start) != end - start) abort();
    free(zeros);
    close(positional);
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
    if (descriptor == STDERR_FILENO) block_while_active("hang-stderr");
    if (is_audit_descriptor(descriptor)) block_while_active("hang-write");
    return REAL(write)(descriptor, bytes, count);
}

int fdatasync(int descriptor) {
    static off_t synced_length;
    if (!is_audit_descriptor(descriptor)) return REAL(fdatasync)(descriptor);
    block_while_active("hang-sync");
    struct stat status;
    if (fstat(descriptor, &status) != 0) abort();
    if (is_active("fail-sync")) {
        if (status.st_size > synced_length) drop_unsynced_bytes(descriptor, synced_length, status.st_size);
        errno = EIO;
        return -1;
    }
    synced_length = status.st_size;
    return 0;
}

int open64(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if (is_audit_path(path)) block_while_active("hang-open");
    return REAL(open64)(path, flags, mode);
}

int statx(int directory, const char *path, int flags, unsigned mask, struct statx *status) {
    /* Rust's standard library probes for statx with a null path, which the header declares impossible. */
    const char *volatile nullable_path = path;
    if (is_audit_path(nullable_path)) block_while_active("hang-stat");
    return REAL(statx)(directory, path, flags, mask, status);
}
