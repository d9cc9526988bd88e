/* Staging of a command's output. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "output.h"

static struct {
    pthread_mutex_t lock; /* held while `staging` is made, renamed or removed */
    char *staging;        /* a hidden folder, or NULL */
    char *staged;         /* the file or folder in it that becomes the output */
    char *target;         /* the output, with links followed */
    const char *shown;    /* the output as the user spelled it */
    bool merge;
    sigset_t signals;
} output = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void require(bool succeeded) {
    if (!succeeded)
        die(EXIT_BAD_INPUT, "cannot write %s: %s", output.shown, strerror(errno));
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

/* After a signal the main thread is still at work, and may add a file during a pass. */
static void remove_staging(void) {
    for (int pass = 0; pass < 8 && output.staging && access(output.staging, F_OK) == 0; pass++)
        nftw(output.staging, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void *wait_for_signal(void *unused) {
    int number;
    sigwait(&output.signals, &number);
    pthread_mutex_lock(&output.lock);
    remove_staging();
    pthread_sigmask(SIG_UNBLOCK, &output.signals, NULL);
    raise(number);
    return unused;
}

/* The lock makes an exit wait for a signal's clean-up, which ends the program itself. */
static void clean_up_at_exit(void) {
    pthread_mutex_lock(&output.lock);
    remove_staging();
    pthread_mutex_unlock(&output.lock);
}

void output_init(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    sigemptyset(&output.signals);
    for (int i = 0; i < COUNT(numbers); i++) {
        struct sigaction inherited; /* nohup's choice stands */
        if (sigaction(numbers[i], NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
            sigaddset(&output.signals, numbers[i]);
    }
    signal(SIGXFSZ, SIG_IGN); /* the write then fails, and is reported */
    pthread_sigmask(SIG_BLOCK, &output.signals, NULL);
    pthread_t thread;
    if (pthread_create(&thread, NULL, wait_for_signal, NULL) != 0 || atexit(clean_up_at_exit) != 0)
        die(EXIT_BAD_INPUT, "cannot start a thread");
    pthread_detach(thread);
}

/* Returns whether the output exists. */
static bool find_target(const char *path, struct stat *info) {
    output.shown = path;
    bool exists = lstat(path, info) == 0;
    output.target = exists ? realpath(path, NULL) : text("%s", path);
    require(output.target && (!exists || stat(output.target, info) == 0));
    return exists;
}

static void make_staging(bool inside_target) {
    char *copy = text("%s", output.target);
    char *pattern = text("%s/.nibble-XXXXXX", inside_target ? copy : dirname(copy));
    pthread_mutex_lock(&output.lock);
    output.staging = mkdtemp(pattern);
    pthread_mutex_unlock(&output.lock);
    require(output.staging != NULL);
    output.staged = text("%s/output", output.staging);
    free(copy);
}

const char *output_begin_file(const char *path) {
    struct stat info;
    bool exists = find_target(path, &info);
    if (exists && !S_ISREG(info.st_mode))
        die(EXIT_BAD_INPUT, "cannot write %s: it is not a regular file", path);
    require(!exists || access(output.target, W_OK) == 0);
    make_staging(false);
    if (exists) {
        output_close(output_open(output.staged));
        chmod(output.staged, info.st_mode & 0777); /* some file systems have no modes */
    }
    return output.staged;
}

static const struct dirent *next_entry(DIR *folder) {
    const struct dirent *entry = readdir(folder);
    while (entry && (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")))
        entry = readdir(folder);
    return entry;
}

const char *output_begin_folder(const char *path, bool merge) {
    struct stat info;
    output.merge = find_target(path, &info);
    if (output.merge) {
        DIR *folder = opendir(output.target);
        require(folder != NULL);
        if (!merge && next_entry(folder))
            die(EXIT_BAD_INPUT, "cannot write %s: the folder exists and is not empty", path);
        closedir(folder);
    }
    make_staging(output.merge);
    require(mkdir(output.staged, 0777) == 0);
    return output.staged;
}

static bool merge_files(void) {
    DIR *folder = opendir(output.staged);
    bool moved = folder != NULL;
    for (const struct dirent *entry; moved && (entry = next_entry(folder));) {
        char *to = text("%s/%s", output.target, entry->d_name);
        moved = renameat(dirfd(folder), entry->d_name, AT_FDCWD, to) == 0;
        free(to);
    }
    if (folder)
        closedir(folder);
    return moved;
}

void output_commit(void) {
    progress_clear();
    pthread_mutex_lock(&output.lock);
    bool moved = output.merge ? merge_files() : rename(output.staged, output.target) == 0;
    pthread_mutex_unlock(&output.lock);
    require(moved);
    clean_up_at_exit();
}

void output_protect(const char *path, const nib_model *model) {
    struct stat written, source;
    if (stat(path, &written) != 0)
        return;
    for (int64_t i = 0; nib_model_file(model, i); i++)
        if (stat(nib_model_file(model, i), &source) == 0 && source.st_dev == written.st_dev &&
            source.st_ino == written.st_ino)
            die(EXIT_BAD_INPUT, "cannot write %s: it is an input of this command", path);
}

int output_open(const char *path) {
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    require(file >= 0);
    return file;
}

void output_write(int file, int64_t offset, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written =
            pwrite(file, (const char *)data + done, bytes - done, offset + (off_t)done);
        require(written > 0);
        done += (size_t)written;
    }
}

void output_close(int file) { require(fsync(file) == 0 && close(file) == 0); }
