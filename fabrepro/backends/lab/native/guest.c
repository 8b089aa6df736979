/* Preloaded into the guest's programs. A system call there costs real time and no virtual time, so this
 * removes the calls that only wait. docs/concepts/lab.md gives the measured effect of each short cut. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

/* A read this large on a socket is the bulk stream, and never a control message. */
#define BULK_BYTES 65536
/* Waking takes virtual time, the more so when several receivers wake at once. */
#define AHEAD_US 1000

enum stream { OTHER, HAS_MORE, JUST_EMPTIED, EMPTY };
static enum stream streams[FD_SETSIZE];
static long drain_us, early_for_us, early_drain_us;
static int idle_selects;
/* One sleep serves all the streams that a thread reads. */
static __thread unsigned sleeps, with_more;
static __thread long next_timer_us = LONG_MAX;
static unsigned emptied_at[FD_SETSIZE];
/* Bytes that have left the socket, and that the program has yet to be told of. */
static ssize_t untold[FD_SETSIZE];
/* This is what a thread's last select waited for. From iperf3 3.16, a thread that sends calls no select. */
static __thread int has_one_sender, is_new_round;
/* While a thread only drains or sends, no time passes and nothing arrives but in its sleeps. So it is enough to ask
 * the kernel for the time, and about the other descriptors, once after each. */
static __thread int is_draining, others_were_idle;
static __thread struct { clockid_t clock; struct timespec time; int is_known; } now;

static ssize_t (*real_read)(int, void *, size_t);
static ssize_t (*real_write)(int, const void *, size_t);
static ssize_t (*real_sendfile)(int, int, off_t *, size_t);
static int (*real_select)(int, fd_set *, fd_set *, fd_set *, struct timeval *);
static int (*real_clock_gettime)(clockid_t, struct timespec *);
static int (*real_close)(int);

/* Other libraries' constructors may do I/O before ours would run. */
static void begin(void)
{
	if (real_close)
		return;
	sscanf(getenv("FABREPRO_DRAIN_US") ?: "", "%ld %ld %ld", &drain_us, &early_for_us, &early_drain_us);
	real_read = dlsym(RTLD_NEXT, "read");
	real_write = dlsym(RTLD_NEXT, "write");
	real_sendfile = dlsym(RTLD_NEXT, "sendfile");
	real_select = dlsym(RTLD_NEXT, "select");
	real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
	real_close = dlsym(RTLD_NEXT, "close");
}

static void time_may_pass(void)
{
	is_draining = others_were_idle = now.is_known = 0;
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	begin();
	if (!is_draining)
		return real_clock_gettime(clock, time);
	if (!now.is_known || now.clock != clock) {
		now.clock = clock;
		now.is_known = real_clock_gettime(clock, &now.time) == 0;
	}
	*time = now.time;
	return now.is_known ? 0 : -1;
}

/* Counted from the time that the program was told, since reading has moved the kernel's clock on a little.
 * The time is asked again at once, so that all that has arrived is counted before the program's timer is due. */
static void doze(long us)
{
	int was_known = now.is_known;
	long ns = now.time.tv_nsec + 1000 * us;
	struct timespec end = {now.time.tv_sec + ns / 1000000000, ns % 1000000000};
	if (was_known)
		clock_nanosleep(now.clock, TIMER_ABSTIME, &end, NULL);
	else
		usleep(us);
	time_may_pass();
	now.is_known = was_known && real_clock_gettime(now.clock, &now.time) == 0;
}

/* A thread that never asks the time keeps to the short one. */
static long period_us(void)
{
	static long began_us;
	if (!now.is_known || early_drain_us <= drain_us)
		return drain_us;
	long now_us = now.time.tv_sec * 1000000 + now.time.tv_nsec / 1000;
	began_us = began_us ?: now_us;
	return now_us - began_us + early_drain_us < early_for_us ? early_drain_us : drain_us;
}

/* Below its low-water mark TCP acknowledges unread data at once, as it does for a reader that keeps up. */
static int adopt(int fd)
{
	int bytes;
	socklen_t size = sizeof bytes;
	if (getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, &size))
		return 0;
	bytes /= 4;
	return setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &bytes, size) == 0;
}

/* Empty the socket on a timer and without copying, so that at most one period's data is ever uncounted. */
static ssize_t drain(int fd, size_t size)
{
	if (streams[fd] == JUST_EMPTIED) {
		/* Let the program count what it has before it sleeps. */
		streams[fd] = EMPTY;
		errno = EAGAIN;
		return -1;
	}
	if (streams[fd] == EMPTY && emptied_at[fd] == sleeps) {
		if (with_more) {
			errno = EAGAIN;
			return -1;
		}
		/* Wake just ahead of the program's timer, so that each interval gets all of its own bytes. */
		long until = next_timer_us > 2 * AHEAD_US ? next_timer_us - AHEAD_US : next_timer_us + 1;
		long period = period_us();
		doze(until < period ? until : period);
		sleeps++;
	}
	is_draining = 1;
	with_more -= streams[fd] == HAS_MORE;
	emptied_at[fd] = sleeps;
	/* TCP writes nothing to the buffer, so that one call can take more than it holds. */
	ssize_t got = untold[fd] ?: recv(fd, NULL, INT_MAX, MSG_DONTWAIT | MSG_TRUNC);
	untold[fd] = got > (ssize_t)size ? got - size : 0;
	got -= untold[fd];
	streams[fd] = untold[fd] ? HAS_MORE : got > 0 ? JUST_EMPTIED : EMPTY;
	with_more += streams[fd] == HAS_MORE;
	return got;
}

ssize_t read(int fd, void *buffer, size_t size)
{
	begin();
	idle_selects = 0;
	if (drain_us && fd >= 0 && fd < FD_SETSIZE && (streams[fd] || (size >= BULK_BYTES && adopt(fd))))
		return drain(fd, size);
	time_may_pass();
	return real_read(fd, buffer, size);
}

/* Newer releases of iperf3 read with recv. */
ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
	idle_selects = 0;
	return flags ? recvfrom(fd, buffer, size, flags, NULL, NULL) : read(fd, buffer, size);
}

ssize_t write(int fd, const void *buffer, size_t size)
{
	begin();
	idle_selects = 0;
	time_may_pass();
	return real_write(fd, buffer, size);
}

/* Return a file that starts with so many zeros. Before Linux 6.5, each read of a hole would fill new pages. */
static int zeros(size_t wanted)
{
	static int file = -1, fills_holes;
	static size_t size;
	if (file < 0) {
		struct utsname system;
		file = memfd_create("zeros", MFD_CLOEXEC);
		fills_holes = uname(&system) == 0 && strverscmp(system.release, "6.5") < 0;
	}
	if (size < wanted && ftruncate(file, wanted) == 0) {
		size = wanted;
		if (fills_holes)
			munmap(mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0), size);
	}
	return file;
}

/* Between two calls of select, iperf3 gives a single stream the same number of blocks each time. So the first call
 * sends them all, from a file of zeros, and the others only report their part. */
ssize_t sendfile(int to, int from, off_t *offset, size_t size)
{
	static int is_full;
	static size_t asked, untold_sent;
	begin();
	idle_selects = 0;
	if (has_one_sender && is_new_round) {
		size_t wanted = asked ?: size;
		ssize_t sent = real_sendfile(to, zeros(wanted), &(off_t){0}, wanted);
		if (sent < 0 && errno != EAGAIN)
			return -1;
		untold_sent += sent > 0 ? sent : 0;
		is_full = sent < (ssize_t)wanted;
		is_draining = 1;
		asked = is_new_round = 0;
	}
	/* After a short count, iperf3 asks again for the rest of the same block. */
	if (!offset || !*offset)
		asked += size;
	if (!has_one_sender || (!untold_sent && !is_full)) {
		time_may_pass();
		return real_sendfile(to, from, offset, size);
	}
	size_t told = untold_sent < size ? untold_sent : size;
	untold_sent -= told;
	errno = EAGAIN;
	return told ? (ssize_t)told : -1;
}

int close(int fd)
{
	begin();
	if (fd >= 0 && fd < FD_SETSIZE)
		streams[fd] = OTHER, untold[fd] = 0;
	time_may_pass();
	return real_close(fd);
}

int select(int count, fd_set *readable, fd_set *writable, fd_set *failed, struct timeval *timeout)
{
	begin();
	/* A program that spins on select holds the virtual clock still. */
	if (++idle_selects > 3) {
		usleep(1000 * (idle_selects < 53 ? idle_selects - 3 : 50));
		time_may_pass();
	}
	int senders = 0;
	for (int fd = 0; writable && fd < count && fd < FD_SETSIZE; fd++)
		senders += FD_ISSET(fd, writable);
	has_one_sender = senders == 1;
	is_new_round = 1;
	next_timer_us = timeout ? timeout->tv_sec * 1000000 + timeout->tv_usec : LONG_MAX;
	int may_wait = !timeout || timeout->tv_sec || timeout->tv_usec;

	/* A drained stream is always ready: its read does the waiting. */
	fd_set drained;
	int forced = 0, others = 0, ready = 0;
	FD_ZERO(&drained);
	for (int fd = 0; readable && fd < count && fd < FD_SETSIZE; fd++)
		if (streams[fd] && FD_ISSET(fd, readable)) {
			FD_CLR(fd, readable);
			FD_SET(fd, &drained);
			forced++;
		} else
			others += FD_ISSET(fd, readable);
	if (!forced) {
		time_may_pass();
		ready = real_select(count, readable, writable, failed, timeout);
	} else if (others_were_idle && !failed) {
		FD_ZERO(readable);
		if (writable)
			FD_ZERO(writable);
	} else {
		ready = real_select(count, readable, writable, failed, &(struct timeval){0});
		others_were_idle = is_draining && others && !ready;
	}
	for (int fd = 0; forced && fd < count && fd < FD_SETSIZE; fd++)
		if (FD_ISSET(fd, &drained))
			FD_SET(fd, readable);
	if (!ready && !forced && may_wait)
		idle_selects = 0; /* it waited */
	return ready < 0 ? ready : ready + forced;
}
