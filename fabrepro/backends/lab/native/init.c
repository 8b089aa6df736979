/* The guest's first process: carry out a job's instructions, copy the results to the host, power off.
 *
 * An instruction is a count and that many words, each ended by a NUL; guest.py writes them.
 * No shell is involved, so a word is only ever text.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/random.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "init.h"

#define HOSTFS_MAGIC 0x00c0ffee
#define MOST_CHILDREN 4096

static struct { pid_t pid; const char *name; } children[MOST_CHILDREN];
static int started, own_namespace;
static FILE *statuses;
static volatile sig_atomic_t timed_out;

static void give_up(const char *what)
{
	/* Not dprintf, which seeks first and so fails on the kernel's log. */
	char line[512];
	int size = snprintf(line, sizeof line, "<0>fabrepro: %.300s: %s\n", what, strerror(errno));
	(void)!write(open("/dev/kmsg", O_WRONLY), line, size);
	reboot(RB_POWER_OFF);
	_exit(1);
}

void must(int holds, const char *what)
{
	if (!holds)
		give_up(what);
}

char *joined(const char *first, const char *second)
{
	char *both;
	must(asprintf(&both, "%s%s", first, second) >= 0, "memory");
	return both;
}

/* The empty name is the guest's own network namespace. */
void enter(const char *node)
{
	static const char *entered = "";
	if (!strcmp(node, entered))
		return;
	int namespace = *node ? open(joined("/run/netns/", node), O_RDONLY) : own_namespace;
	must(setns(namespace, CLONE_NEWNET) == 0, node);
	if (*node)
		close(namespace);
	entered = node;
}

/* A few sysctls, such as net.ipv4.tcp_mem, belong to the whole guest and not to a node. */
static FILE *open_on(const char *node, const char *path, const char *mode)
{
	enter(node);
	FILE *file = fopen(path, mode);
	if (file)
		return file;
	enter("");
	return fopen(path, mode);
}

/* What the kernel lacks or refuses shows when it is read back. */
void set(const char *node, const char *path, const char *value)
{
	FILE *file = open_on(node, path, "w");
	if (file) {
		fputs(value, file);
		fclose(file);
	}
}

static void read_files(const char *name, const char *node, char **paths)
{
	FILE *out = fopen(joined(name, ".out"), "w");
	char line[4096];
	must(out != NULL, name);
	for (; *paths; paths++) {
		FILE *file = open_on(node, *paths, "r");
		if (!file)
			continue;
		while (fgets(line, sizeof line, file))
			fprintf(out, "%s:%s", *paths, line);
		fclose(file);
	}
	must(fclose(out) == 0, name);
}

static void start(const char *name, const char *node, const char *input, const char *drain_us, char **argv)
{
	must(started < MOST_CHILDREN, "too many commands");
	must(setenv("FABREPRO_DRAIN_US", drain_us, 1) == 0, "memory");
	char *out = joined(name, ".out"), *err = joined(name, ".err");
	enter(node);
	/* After fork, each page that either process touched would be a fault, and a fault costs three calls. */
	pid_t pid = vfork();
	if (!pid) {
		dup2(memfd_create("stdin", MFD_CLOEXEC), 0);
		dup2(open(out, O_WRONLY | O_CREAT | O_CLOEXEC, 0644), 1);
		dup2(open(err, O_WRONLY | O_CREAT | O_CLOEXEC, 0644), 2);
		if (pwrite(0, input, strlen(input), 0) >= 0)
			execv(argv[0], argv);
		dprintf(2, "%s: %m\n", argv[0]);
		_exit(127);
	}
	must(pid > 0, "fork");
	children[started].pid = pid;
	children[started++].name = name;
}

static int has_ended(int child, int options)
{
	int status;
	if (children[child].pid && waitpid(children[child].pid, &status, options) > 0) {
		fprintf(statuses, "%s %d\n", children[child].name,
			WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
		children[child].pid = 0;
	}
	return !children[child].pid;
}

static void end(const char *name, int signal)
{
	for (int child = 0; child < started; child++)
		if (children[child].pid && !strcmp(children[child].name, name)) {
			kill(children[child].pid, signal);
			has_ended(child, 0);
		}
}

static int is_listed(const char *node, const char *path, unsigned port)
{
	FILE *table = open_on(node, path, "r");
	char line[256];
	unsigned local, state, found = 0;
	if (!table)
		return 0;
	while (fgets(line, sizeof line, table))
		found |= sscanf(line, "%*d: %*x:%x %*x:%*x %x", &local, &state) == 2 && local == port && state == 10;
	fclose(table);
	return found;
}

static int is_listening(const char *node, unsigned port)
{
	return is_listed(node, "/proc/self/net/tcp", port) || is_listed(node, "/proc/self/net/tcp6", port);
}

/* Before Linux 5.19 the kernel takes no entropy from the host. Every seed would then give the same random numbers,
 * and a program that asks for some would wait. */
static void seed(const char *number)
{
	struct { int bits, size; char bytes[64]; } entropy = {512, sizeof entropy.bytes, ""};
	strncpy(entropy.bytes, number, sizeof entropy.bytes - 1);
	int pool = open("/dev/urandom", O_WRONLY);
	must(ioctl(pool, RNDADDENTROPY, &entropy) == 0, "seed");
	close(pool);
}

static void load_module(const char *name, const char *parameters)
{
	enter("");
	int file = open(joined("/run/job/", joined(name, ".ko")), O_RDONLY);
	must(syscall(SYS_finit_module, file, parameters, 0) == 0, joined("cannot load ", name));
	close(file);
}

static void end_commands(int signal)
{
	(void)signal;
	timed_out = 1;
	kill(-1, SIGKILL);
	alarm(600); /* the steps that follow get a limit too */
}

static void carry_out(char **word)
{
	if (!strcmp(word[0], "env"))
		setenv(word[1], word[2], 1);
	else if (!strcmp(word[0], "seed"))
		seed(word[1]);
	else if (!strcmp(word[0], "module"))
		load_module(word[1], word[2]);
	else if (!strcmp(word[0], "node"))
		add_node(word[1]);
	else if (!strcmp(word[0], "link"))
		add_link(word + 1);
	else if (!strcmp(word[0], "port"))
		add_port(word + 1);
	else if (!strcmp(word[0], "route"))
		add_route(word + 1);
	else if (!strcmp(word[0], "no-offload"))
		turn_offload_off(word[1], word[2]);
	else if (!strcmp(word[0], "limit"))
		alarm(atoi(word[1]));
	else if (!strcmp(word[0], "pause"))
		usleep(atoi(word[1]));
	else if (!strcmp(word[0], "set"))
		set(word[1], word[2], word[3]);
	else if (!strcmp(word[0], "read"))
		read_files(word[1], word[2], word + 3);
	else if (!strcmp(word[0], "start"))
		start(word[1], word[2], word[3], word[4], word + 5);
	else if (!strcmp(word[0], "listen"))
		do
			usleep(10000);
		while (!is_listening(word[1], atoi(word[2])) && !has_ended(started - 1, WNOHANG));
	else if (!strcmp(word[0], "finish"))
		has_ended(started - 1, 0);
	else if (!strcmp(word[0], "await"))
		end(word[1], 0);
	else if (!strcmp(word[0], "stop"))
		end(word[1], SIGTERM);
	else if (!strcmp(word[0], "wait"))
		for (int child = 0; child < started; child++)
			has_ended(child, 0);
	else
		give_up(word[0]);
}

static char *next_word(FILE *file)
{
	char *word = NULL;
	size_t size = 0;
	return getdelim(&word, &size, 0, file) < 0 ? NULL : word;
}

/* Results wait in the guest's memory until the end, so that a full disk cannot spoil a measurement. */
static void store(const char *name)
{
	static char block[65536];
	int from = open(name, O_RDONLY), to = -1;
	ssize_t size;
	while ((size = read(from, block, sizeof block)) > 0) {
		if (to < 0)
			must((to = open(joined("/run/job/", name), O_WRONLY | O_CREAT, 0644)) >= 0, "cannot store");
		errno = ENOSPC; /* a short write sets none */
		must(write(to, block, size) == size, "cannot store");
	}
	must(size == 0 && (to < 0 || close(to) == 0), "cannot store");
	close(from);
}

static void mount_on(const char *folder, const char *type, const char *source)
{
	mkdir(folder, 0755);
	must(mount("none", folder, type, 0, source) == 0, folder);
}

int main(void)
{
	struct statfs root;
	if (getpid() != 1 || statfs("/", &root) || root.f_type != HOSTFS_MAGIC) {
		fputs("This runs only as the first process of a lab guest.\n", stderr);
		return 1;
	}
	mount_on("/dev", "devtmpfs", NULL);
	mount_on("/proc", "proc", NULL);
	mount_on("/sys", "sysfs", NULL);
	mount_on("/run", "tmpfs", NULL);
	/* The sources are paths on the host, as the kernel's own process sees them. */
	mount_on("/run/job", "hostfs", "/proc/self/cwd/");
	mount_on("/run/native", "hostfs", "/proc/self/fd/8/");
	must(mkdir("/run/netns", 0755) == 0, "/run/netns");
	must(mkdir("/run/out", 0755) == 0 && chdir("/run/out") == 0, "/run/out");
	while (open("/dev/null", O_RDWR) < 2)
		;
	own_namespace = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
	signal(SIGALRM, end_commands);

	FILE *instructions = fopen("/run/job/instructions", "re");
	statuses = fopen(".statuses", "we");
	must(instructions && statuses, "instructions");
	for (char *count; (count = next_word(instructions));) {
		char **words = calloc(atoi(count) + 1, sizeof *words);
		for (int i = 0; i < atoi(count); i++)
			words[i] = next_word(instructions);
		carry_out(words);
	}
	fputs(timed_out ? "timed-out\n" : "done\n", statuses);
	must(fclose(statuses) == 0, "statuses");

	DIR *results = opendir(".");
	for (struct dirent *entry; (entry = readdir(results));)
		if (entry->d_name[0] != '.')
			store(entry->d_name);
	store(".statuses"); /* last: its final line tells the host that all is there */
	return reboot(RB_POWER_OFF);
}
