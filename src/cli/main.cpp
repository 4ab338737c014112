#include "cli/cli.h"

int main(int argc, char** argv) { return nybble::cli::run_program({argv + 1, argv + argc}); }
