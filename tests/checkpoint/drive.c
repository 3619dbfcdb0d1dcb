/* A FUSE file system that refuses what Colab's mount of Google Drive refuses: drive STORE MOUNTPOINT.
 *
 * Files are kept in STORE/files, and a deleted one goes to STORE/trash, where it still takes space. There are no
 * locks and no links, chmod does nothing, and times are whole seconds. Each change is a line on standard output.
 * While STORE/outage exists, the paths that hold its text give EIO. */
#define FUSE_USE_VERSION 31
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define RESULT(call) ((call) < 0 ? -errno : 0)
#define INSIDE(path) ((path)[1] ? (path) + 1 : ".")
typedef struct fuse_file_info File;
static int store, root;

static void note(const char *change, const char *path) { dprintf(1, "%s %s\n", change, path); }

static int is_out(const char *path) {
  char text[256] = "";
  int outage = openat(store, "outage", O_RDONLY);
  if (outage < 0) return 0;
  int length = read(outage, text, sizeof text - 1);
  close(outage);
  return length >= 0 && strstr(path, text);
}

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
  config->entry_timeout = config->attr_timeout = 0;
  note("mounted", "/");
  return NULL;
}

static int get_attributes(const char *path, struct stat *found, File *file) {
  if (is_out(path)) return -EIO;
  if (fstatat(root, INSIDE(path), found, 0) < 0) return -errno;
  found->st_mode = S_ISDIR(found->st_mode) ? S_IFDIR | 0700 : S_IFREG | 0600;
  found->st_mtim.tv_nsec = found->st_ctim.tv_nsec = 0;
  return 0;
}

static int list(const char *path, void *names, fuse_fill_dir_t add, off_t at, File *file, enum fuse_readdir_flags how) {
  DIR *folder = fdopendir(openat(root, INSIDE(path), O_RDONLY));
  if (!folder) return -errno;
  for (struct dirent *entry; (entry = readdir(folder));) add(names, entry->d_name, NULL, 0, 0);
  return closedir(folder);
}

static int open_file(const char *path, File *file) {
  if (file->flags & O_ACCMODE) note(file->flags & O_CREAT ? "create" : "rewrite", path);
  int descriptor = openat(root, INSIDE(path), file->flags, 0600);
  file->fh = descriptor;
  return RESULT(descriptor);
}

static int read_file(const char *path, char *data, size_t size, off_t at, File *file) {
  int count = pread(file->fh, data, size, at);
  return count < 0 ? -errno : count;
}

static int write_file(const char *path, const char *data, size_t size, off_t at, File *file) {
  int count = pwrite(file->fh, data, size, at);
  return count < 0 ? -errno : count;
}

static int resize(const char *path, off_t size, File *file) {
  note("truncate", path);
  int descriptor = openat(root, INSIDE(path), O_WRONLY), result = RESULT(ftruncate(descriptor, size));
  close(descriptor);
  return result;
}

static int trash(const char *path) {
  static int count;
  char name[32];
  note("delete", path);
  sprintf(name, "trash/%d-%d", getpid(), count++);
  return RESULT(renameat(root, INSIDE(path), store, name));
}

static int move(const char *from, const char *to, unsigned flags) {
  note("rename", from);
  return flags ? -EINVAL : RESULT(renameat(root, INSIDE(from), root, INSIDE(to)));
}

static int make_folder(const char *path, mode_t mode) {
  note("mkdir", path);
  return RESULT(mkdirat(root, INSIDE(path), 0700));
}

static int remove_folder(const char *path) {
  note("rmdir", path);
  return RESULT(unlinkat(root, INSIDE(path), AT_REMOVEDIR));
}

static int create(const char *path, mode_t mode, File *file) { return open_file(path, file); }
static int release(const char *path, File *file) { return close(file->fh); }
static int ignore_mode(const char *path, mode_t mode, File *file) { return 0; }
static int no_symlink(const char *from, const char *to) { return -EOPNOTSUPP; }
static int no_link(const char *from, const char *to) { return -ENOSYS; }
static int no_lock(const char *path, File *file, int command, struct flock *lock) { return -ENOSYS; }
static int no_flock(const char *path, File *file, int command) { return -ENOSYS; }

int main(int count, char **arguments) {
  struct fuse_operations operations = {
      .init = start, .getattr = get_attributes, .readdir = list, .open = open_file, .create = create,
      .read = read_file, .write = write_file, .truncate = resize, .release = release, .unlink = trash,
      .rename = move, .mkdir = make_folder, .rmdir = remove_folder, .chmod = ignore_mode,
      .symlink = no_symlink, .link = no_link, .lock = no_lock, .flock = no_flock};
  store = open(arguments[1], O_RDONLY);
  mkdirat(store, "files", 0700);
  mkdirat(store, "trash", 0700);
  root = openat(store, "files", O_RDONLY);
  char *options[] = {"drive", "-f", "-s", "-o", "fsname=drive,subtype=drive", arguments[2]};
  return fuse_main(6, options, &operations, NULL);
}
