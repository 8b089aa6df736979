/* Preloaded into the User-Mode Linux binary, so that the kernel's source needs no patch. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

static uint64_t random_state;
static long (*real_ptrace)(enum __ptrace_request, ...);

__attribute__((constructor)) static void begin(void)
{
	random_state = strtoull(getenv("FABREPRO_SEED") ?: "0", NULL, 10);
	real_ptrace = dlsym(RTLD_NEXT, "ptrace");
}

/* The guest's clock stands still while its programs compute. They are this process's children, so the host knows. */
__attribute__((destructor)) static void end(void)
{
	struct rusage used;
	if (getrusage(RUSAGE_CHILDREN, &used) == 0)
		dprintf(1, "\nfabrepro-computed %ld.%06ld\n", used.ru_utime.tv_sec, used.ru_utime.tv_usec);
}

/* All of the guest's entropy comes through here, so the seed decides the run. The generator is SplitMix64. */
ssize_t getrandom(void *buffer, size_t size, unsigned flags)
{
	(void)flags;
	for (size_t i = 0; i < size; i++) {
		uint64_t z = random_state += 0x9e3779b97f4a7c15;
		z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
		z = (z ^ z >> 27) * 0x94d049bb133111eb;
		((unsigned char *)buffer)[i] = z ^ z >> 31;
	}
	return size;
}

/* The guest was started in a session of its own, with its watchdog, and must stay in that process group. */
pid_t setsid(void)
{
	return getsid(0);
}

/* Guest memory is a temporary file. As a memfd it needs no roomy, executable /dev/shm and cannot be left behind. */
int open64(const char *path, int flags, ...)
{
	va_list arguments;
	va_start(arguments, flags);
	mode_t mode = va_arg(arguments, mode_t);
	va_end(arguments);
	if ((flags & O_TMPFILE) == O_TMPFILE)
		return memfd_create("guest", MFD_CLOEXEC);
	return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* Landlock governs a file's contents, but not its mode, owner or times, nor before Linux 6.2 its length. A guest
 * changes those only through the calls below, which refuse whatever lies outside the run's folder. */
static int is_the_runs(int fd)
{
	static char link[32], path[PATH_MAX], folder[PATH_MAX]; /* the kernel's stacks are small */
	snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
	ssize_t size = readlink(link, path, sizeof path), prefix = readlink("/proc/self/cwd", folder, sizeof folder);
	if (prefix > 0 && size > prefix && !memcmp(path, folder, prefix) && path[prefix] == '/')
		return 1;
	errno = EACCES;
	return 0;
}

static int names_the_runs(const char *path)
{
	int fd = syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_CLOEXEC);
	if (fd < 0)
		return 0;
	int is_inside = is_the_runs(fd);
	close(fd);
	return is_inside;
}

int chmod(const char *path, mode_t mode)
{
	return names_the_runs(path) ? syscall(SYS_chmod, path, mode) : -1;
}

int fchmod(int fd, mode_t mode)
{
	/* The kernel also sets the mode of its own memory, which has no name. */
	struct stat status;
	int is_nameless = fstat(fd, &status) == 0 && status.st_nlink == 0;
	return is_nameless || is_the_runs(fd) ? syscall(SYS_fchmod, fd, mode) : -1;
}

int chown(const char *path, uid_t owner, gid_t group)
{
	return names_the_runs(path) ? syscall(SYS_chown, path, owner, group) : -1;
}

int fchown(int fd, uid_t owner, gid_t group)
{
	return is_the_runs(fd) ? syscall(SYS_fchown, fd, owner, group) : -1;
}

int utimes(const char *path, const struct timeval times[2])
{
	return names_the_runs(path) ? syscall(SYS_utimes, path, times) : -1;
}

int futimes(int fd, const struct timeval times[2])
{
	return is_the_runs(fd) ? syscall(SYS_futimesat, fd, NULL, times) : -1;
}

int truncate64(const char *path, off64_t length)
{
	return names_the_runs(path) ? syscall(SYS_truncate, path, length) : -1;
}

/* The kernel fetches a process's vector registers at each stop and stores them again at each start, which is a
 * third of the cost of a stop. So they are kept here, and stored only if they have changed. */
static struct vectors {
	pid_t pid; /* 0 while nothing is known */
	int is_stored;
	int has_only_sse; /* the process itself has no wider register in use */
	size_t size;
	char bytes[16384];
} kept[8];

/* The header after the first 512 bytes has a bit for each kind of register in use. The protection keys never change. */
static int uses_only_sse(const struct vectors *own)
{
	const uint64_t x87_sse_and_keys = 0x203;
	uint64_t in_use;
	memcpy(&in_use, own->bytes + 512, sizeof in_use);
	return !(in_use & ~x87_sse_and_keys);
}

/* Linux 6.12 restores 2,696 bytes of register state, and a host with more (AMX) takes only its full size.
 * The rest stays zero, which is right: no guest process can have been given leave to use those registers. */
static long store(struct vectors *own)
{
	static size_t full_size;
	int had_only_sse = own->has_only_sse;
	own->has_only_sse = uses_only_sse(own);
	own->is_stored = 1;
	/* The old call for the SSE registers costs the host a tenth as much. */
	if (had_only_sse && own->has_only_sse)
		return real_ptrace(PTRACE_SETFPREGS, own->pid, NULL, own->bytes);
	if (!full_size) {
		static char room[sizeof own->bytes];
		struct iovec whole = {room, sizeof room};
		if (real_ptrace(PTRACE_GETREGSET, own->pid, NT_X86_XSTATE, &whole) < 0)
			return -1;
		full_size = whole.iov_len;
	}
	if (own->size < full_size)
		memset(own->bytes + own->size, 0, full_size - own->size);
	return real_ptrace(PTRACE_SETREGSET, own->pid, NT_X86_XSTATE, &(struct iovec){own->bytes, full_size});
}

static long forget(struct vectors *own)
{
	long result = own->pid && !own->is_stored ? store(own) : 0;
	own->pid = 0;
	return result;
}

static long exchange(struct vectors *own, int is_fetch, pid_t pid, struct iovec *data)
{
	int is_known = own->pid == pid && own->size == data->iov_len;
	if (is_known && is_fetch) {
		memcpy(data->iov_base, own->bytes, own->size);
		return 0;
	}
	if (is_known && !memcmp(data->iov_base, own->bytes, own->size))
		return 0;
	if (!is_known)
		forget(own);
	if (is_fetch && real_ptrace(PTRACE_GETREGSET, pid, NT_X86_XSTATE, data) < 0)
		return -1;
	own->pid = pid;
	own->is_stored = is_fetch;
	own->size = data->iov_len;
	memcpy(own->bytes, data->iov_base, own->size);
	if (!is_known)
		own->has_only_sse = is_fetch && uses_only_sse(own);
	return 0;
}

long ptrace(enum __ptrace_request request, ...)
{
	va_list arguments;
	va_start(arguments, request);
	pid_t pid = va_arg(arguments, pid_t);
	void *address = va_arg(arguments, void *);
	struct iovec *data = va_arg(arguments, struct iovec *);
	va_end(arguments);

	struct vectors *own = &kept[pid % (sizeof kept / sizeof *kept)];
	int is_exchange = request == PTRACE_GETREGSET || request == PTRACE_SETREGSET;
	if (is_exchange && (uintptr_t)address == NT_X86_XSTATE && data->iov_len <= sizeof own->bytes)
		return exchange(own, request == PTRACE_GETREGSET, pid, data);
	if (own->pid != pid || request == PTRACE_GETREGS || request == PTRACE_SETREGS || request == PTRACE_GETSIGINFO)
		return real_ptrace(request, pid, address, data);
	if (request == PTRACE_CONT)
		own->is_stored = 0; /* only the kernel's stub runs, which needs none of them but may spoil them */
	else if (request == PTRACE_SETOPTIONS)
		own->pid = 0; /* a new process, with the number of an old one */
	else if (forget(own) < 0)
		return -1;
	return real_ptrace(request, pid, address, data);
}
