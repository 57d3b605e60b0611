// Preloaded into Redis, this notes how long each file was when it was last synced.
// The note is the file .synced.INODE in the working directory.
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_and_note(long call, int fd) {
	struct stat before;
	int is_file = fstat(fd, &before) == 0 && S_ISREG(before.st_mode);
	int result = syscall(call, fd);
	if (result == 0 && is_file) {
		// A link's target is the text, and a rename replaces it whole, even under SIGKILL.
		char note[64], draft[64], length[32];
		snprintf(note, sizeof note, ".synced.%lu", (unsigned long)before.st_ino);
		snprintf(draft, sizeof draft, ".draft.%ld", syscall(SYS_gettid));
		snprintf(length, sizeof length, "%ld", (long)before.st_size);
		if (symlink(length, draft) == 0) rename(draft, note);
	}
	return result;
}

int fsync(int fd) { return sync_and_note(SYS_fsync, fd); }
int fdatasync(int fd) { return sync_and_note(SYS_fdatasync, fd); }
