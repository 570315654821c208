/*
 * How ucx_info --pid asks a live process about itself. It connects to an abstract socket named
 * UCS_INSPECT_SOCKET, the process id, a dot and a random number, and sends a hello with no body.
 *
 * The answer is lines of tab-separated fields: a kind, then NAME=TEXT or NAME#NUMBER. A line
 * belongs to the last "worker" line before it, unless its kind is "process", "counter" or "end".
 */
#ifndef UCS_STATS_INSPECT_WIRE_H
#define UCS_STATS_INSPECT_WIRE_H

#define UCS_INSPECT_SOCKET "laneway.inspect."
#define UCS_INSPECT_MAGIC 0x4c57494eu

/* Fits a socket's default buffer, so the process never waits for its reader. */
#define UCS_INSPECT_MAX_ANSWER (128 << 10)

#endif
