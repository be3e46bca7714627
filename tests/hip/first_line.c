/* Prints the first line of a file. */

#include <fcntl.h>
#include <stdio.h>

int main(int count, char **arguments) {
    char line[256];
    FILE *file = count == 2 ? fdopen(open(arguments[1], O_RDONLY), "r") : NULL;
    return !file || !fgets(line, sizeof line, file) || fputs(line, stdout) < 0;
}
