# Reads one vendor's lines of figures.tsv: a way, a figure's name, and microseconds. Prints the ways
# side by side, and then a line for each goal that starts with PASS, FAIL or SKIP.
BEGIN { FS = "\t" }

{
    if (!($2 in is_listed)) names[++name_count] = $2
    is_listed[$2]
    ways[$2] = ways[$2] sprintf("  %-34s %12s\n", $1, $3)
    if ($3 != "-") time[$1, $2] = $3
}

# A goal is met if the baseline's time is at least `share` of the way's.
function goal(text, way, name, baseline_way, baseline_name, share,    reached) {
    if (!((way, name) in time) || !((baseline_way, baseline_name) in time)) {
        printf "SKIP %s: not measured\n", text
        return
    }
    reached = time[baseline_way, baseline_name] / time[way, name]
    printf "%s %s: %.0f%% of its speed, for a goal of %.0f%%\n", (reached >= share ? "PASS" : "FAIL"),
        text, 100 * reached, 100 * share
}

END {
    for (i = 1; i <= name_count; i++) printf "%s bytes, in microseconds\n%s", names[i], ways[names[i]]

    goal("IPC beside a bare copy", "default", "message 67108864", "bare", "copy 67108864", 0.95)
    goal("staging beside copies both ways", "staged", "message 67108864", "bare", "both ways 67108864", 0.9)
    goal("8 B beside the bare ping-pong", "default", "message 8", "bare", "message 8", 1 / 1.3)
    goal("a batch of gets beside a bare copy", "batch", "get batch 33554432", "bare", "single copy 33554432", 0.8)
    goal("a batch of puts beside a bare copy", "batch", "put batch 33554432", "bare", "single copy 33554432", 0.8)
    for (i = 1; i <= name_count; i++) {
        if (("UCX", names[i]) in time) goal(names[i] " beside UCX", "default", names[i], "UCX", names[i], 1)
    }
}
