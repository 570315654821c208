# Turns a GoogleTest log into result lines. It reads the text, because a crash leaves no XML report.
# Variables: name, status and ending of the run, and results, the file to append to.

function report(line) {
    print line >>results
    if (line !~ /^PASS/)
        print line
    test = ""
}

function fail(what, why,    i) {
    for (i = (lines > 60 ? lines - 59 : 1); i <= lines; i++)
        print "    " output[i]
    report("FAIL " what ": " why "; see " FILENAME)
    failed++
}

# GoogleTest prints the reason on the line after "FILE:LINE: Skipped".
function skip_reason(    i) {
    for (i = 1; i < lines; i++)
        if (output[i] ~ /: Skipped$/ && output[i + 1] != "")
            return output[i + 1]
    return "no reason given"
}

/^\[==========\] Running / { planned = $3 }
/^\[ RUN      \] / { test = $4; started++; lines = 0; next }
test != "" && index($0, "[       OK ] " test) { report("PASS " test); passed++; next }
test != "" && index($0, "[  SKIPPED ] " test) { report("SKIP " test ": " skip_reason()); next }
test != "" && index($0, "[  FAILED  ] " test) { fail(test, "failed"); next }
{ output[++lines] = $0 }

END {
    if (test != "")
        fail(test, ending ", and " planned - started " later tests did not run")
    else if (started < planned || (status != 0 && !failed))
        fail(name, ending " outside any test")
    print name ": " passed + 0 " of " planned + 0 " tests passed"
}
