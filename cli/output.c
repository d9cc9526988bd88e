/* Staging of a command's output. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <libgen.h>
#include <pthread.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "output.h"

/* A staging folder holds "output", and "replaced" while that is merged into an existing folder. Its
 * command keeps it locked, so one that is not locked was left by a command that was killed. */
#define STAGING_PREFIX ".nibble-"

static struct {
    pthread_mutex_t lock; /* held while `staging` is made, renamed or removed */
    char *staging;        /* a hidden folder, or NULL */
    char *staged;         /* the file or folder in it that becomes the output */
    char *target;         /* the output, with links followed */
    const char *shown;    /* the output as the user spelled it */
    bool merge, committed;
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
    if (output.committed) { /* too late to fail */
        pthread_mutex_unlock(&output.lock);
        return unused;
    }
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
    static const int numbers[] = {SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                  SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU};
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

static int is_entry(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* Whether this is a dead command's staging folder, which only mkdtemp makes with such a name and
 * mode. Its unfinished output is then removed. */
static bool sweep(const char *folder, const char *name) {
    if (fnmatch(STAGING_PREFIX "??????", name, 0) != 0)
        return false;
    char *path = text("%s/%s", folder, name), *unfinished = text("%s/output", path);
    struct stat info;
    int held = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    bool unlocked = held >= 0 && flock(held, LOCK_EX | LOCK_NB) == 0;
    bool dead = unlocked || (held >= 0 && errno != EWOULDBLOCK); /* or there are no locks here */
    if (unlocked && fstat(held, &info) == 0 && (info.st_mode & 0777) == 0700) {
        nftw(unfinished, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
        rmdir(path);
    }
    if (held >= 0)
        close(held);
    free(unfinished);
    free(path);
    return dead;
}

/* Returns whether the folder has anything else. */
static bool sweep_folder(const char *path) {
    DIR *folder = opendir(path);
    bool occupied = folder == NULL;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        occupied |= is_entry(entry) && !sweep(path, entry->d_name);
    if (folder)
        closedir(folder);
    return occupied;
}

static void make_staging(bool inside_target, bool must_be_empty) {
    char *copy = text("%s", output.target), *folder = inside_target ? copy : dirname(copy);
    if (sweep_folder(folder) && must_be_empty)
        die(EXIT_BAD_INPUT, "cannot write %s: the folder exists and is not empty", output.shown);
    signal(SIGPIPE, SIG_IGN); /* a closed pipe is then an error, which cleans up */
    do {                      /* another command may sweep the folder away before it is locked */
        char *pattern = text("%s/" STAGING_PREFIX "XXXXXX", folder);
        pthread_mutex_lock(&output.lock);
        free(output.staging);
        output.staging = mkdtemp(pattern);
        pthread_mutex_unlock(&output.lock);
        require(output.staging != NULL);
        flock(open(output.staging, O_RDONLY | O_CLOEXEC), LOCK_EX); /* until the program ends */
    } while (access(output.staging, F_OK) != 0 && errno == ENOENT);
    output.staged = text("%s/output", output.staging);
    free(copy);
}

const char *output_begin_file(const char *path) {
    struct stat info;
    bool exists = find_target(path, &info);
    if (exists && !S_ISREG(info.st_mode))
        die(EXIT_BAD_INPUT, "cannot write %s: it is not a regular file", path);
    require(!exists || access(output.target, W_OK) == 0);
    make_staging(false, false);
    if (exists) {
        output_close(output_open(output.staged));
        chmod(output.staged, info.st_mode & 0777); /* some file systems have no modes */
    }
    return output.staged;
}

const char *output_begin_folder(const char *path, bool merge) {
    struct stat info;
    output.merge = find_target(path, &info);
    errno = ENOTDIR;
    require(!output.merge || S_ISDIR(info.st_mode));
    make_staging(output.merge, output.merge && !merge);
    require(mkdir(output.staged, 0777) == 0);
    return output.staged;
}

/* Moves the file, if there is one. A folder is never moved, and so never replaced. */
static bool move_file(const char *from, const char *to, const char *name) {
    char *old = text("%s/%s", from, name), *new = text("%s/%s", to, name);
    struct stat info;
    bool moved = lstat(old, &info) != 0 || S_ISDIR(info.st_mode) || rename(old, new) == 0;
    free(old);
    free(new);
    return moved;
}

/* All or none: if one file cannot take its place, those before it are taken back. */
static bool merge_files(void) {
    struct dirent **entries;
    char *replaced = text("%s/replaced", output.staging);
    int count =
        mkdir(replaced, 0700) == 0 ? scandir(output.staged, &entries, is_entry, alphasort) : -1;
    int done = 0;
    while (done < count && move_file(output.target, replaced, entries[done]->d_name) &&
           move_file(output.staged, output.target, entries[done]->d_name))
        done++;
    int cause = errno;
    for (int i = 0; i < count; i++) {
        if (done < count && i < done)
            move_file(output.target, output.staged, entries[i]->d_name);
        if (done < count)
            move_file(replaced, output.target, entries[i]->d_name);
        free(entries[i]);
    }
    if (count >= 0)
        free((void *)entries);
    free(replaced);
    errno = cause;
    return done == count;
}

void output_commit(void) {
    progress_clear();
    flush_output();
    pthread_mutex_lock(&output.lock);
    output.committed = output.merge ? merge_files() : rename(output.staged, output.target) == 0;
    pthread_mutex_unlock(&output.lock);
    require(output.committed);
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
