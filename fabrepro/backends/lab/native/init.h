/* What init.c and network.c share. */

void must(int holds, const char *what);
char *joined(const char *first, const char *second);
void enter(const char *node);
void set(const char *node, const char *path, const char *value);

void add_node(const char *node);
void add_link(char **word);
void add_port(char **word);
void add_route(char **word);
void turn_offload_off(const char *node, const char *device);
