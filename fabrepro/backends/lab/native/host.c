/* Preloaded into the User-Mode Linux binary, so that the kernel's source needs no patch. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static uint64_t random_state;
static long (*real_ptrace)(enum __ptrace_request, ...);

__attribute__((constructor)) static void begin(void)
{
	random_state = strtoull(getenv("FABREPRO_SEED") ?: "0", NULL, 10);
	real_ptrace = dlsym(RTLD_NEXT, "ptrace");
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

/* Linux 6.12 restores 2,696 bytes of register state, and a host with more (AMX) takes only its full size.
 * The rest stays zero, which is right: no guest process can have been given leave to use those registers. */
long ptrace(enum __ptrace_request request, ...)
{
	static char padded[65536];
	static size_t full_size;
	va_list arguments;
	va_start(arguments, request);
	pid_t pid = va_arg(arguments, pid_t);
	void *address = va_arg(arguments, void *);
	struct iovec *data = va_arg(arguments, struct iovec *);
	va_end(arguments);

	if (request != PTRACE_SETREGSET || (uintptr_t)address != NT_X86_XSTATE)
		return real_ptrace(request, pid, address, data);
	struct iovec whole = {padded, full_size ?: sizeof padded};
	if (!full_size) {
		if (real_ptrace(PTRACE_GETREGSET, pid, address, &whole) < 0)
			return -1;
		full_size = whole.iov_len;
		memset(padded, 0, sizeof padded);
	}
	if (data->iov_len >= full_size)
		return real_ptrace(request, pid, address, data);
	memcpy(padded, data->iov_base, data->iov_len);
	return real_ptrace(request, pid, address, &whole);
}
