#!/bin/sh
# A stand-in for launchctl, in the shell because qmlxctl asks it five times a second. It never restarts a job.
#
# Its state is in ~/launchd, where `loaded` holds the plist. If `bootstrap-status` is there, bootstrap fails with that
# status. PYTHON runs launchctl.py, which starts the job and writes `pid` and `exit`.

cd "$HOME/launchd" || exit

start() {
    rm -f exit
    "$PYTHON" -IS "${0%.sh}.py" >/dev/null 2>&1 &
    while [ ! -e pid ] && kill -0 $! 2>/dev/null; do sleep 0.02; done
}

stop() {
    { read -r pid <pid && kill "$pid"; } 2>/dev/null
    while [ -e pid ]; do sleep 0.02; done
}

[ "$1" = print ] || printf '%s\n' "$*" >>calls
[ "$1" = bootstrap ] || [ -e loaded ] || exit 113
case $1 in
bootstrap)
    if [ -e bootstrap-status ]; then
        read -r status <bootstrap-status
        echo "Bootstrap failed: $status" >&2
        exit "$status"
    fi
    [ -e loaded ] && exit 5
    cp "$3" loaded && start
    ;;
bootout)
    stop
    rm loaded
    ;;
kickstart)
    [ "$2" = -k ] && stop
    [ -e pid ] || start
    ;;
print)
    if { read -r pid <pid; } 2>/dev/null; then
        printf '\tstate = running\n\tpid = %s\n\tlast exit code = (never exited)\n' "$pid"
    else
        read -r status <exit
        printf '\tstate = not running\n\tlast exit code = %s\n' "$status"
    fi
    ;;
esac
