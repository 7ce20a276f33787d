# How a job says that it cannot run here, and what the summary makes of a job's end.

UNAVAILABLE=77

# unavailable REASON: ends the job, with the reason as its last line of output.
unavailable() {
    tr -s '[:space:]' ' ' <<<"$1" >&2
    echo >&2
    exit $UNAVAILABLE
}

# verdict STATUS LOG IS_NAMED: whoever names a job wants it to run, so it is then never skipped.
verdict() {
    if (($1 == 0)); then
        echo passed
    elif (($1 == UNAVAILABLE && !$3)); then
        echo "SKIPPED: $(tail -n 1 "$2")"
    else
        echo FAILED
    fi
}
