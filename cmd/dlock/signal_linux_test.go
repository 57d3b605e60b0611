package main

import (
	"runtime/debug"
	"slices"
	"testing"
)

func TestIgnoredSignalsStayIgnored(t *testing.T) {
	t.Parallel()
	signals := "HUP INT"
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "1"}) {
		signals += " QUIT TERM USR1 USR2 PIPE ALRM TSTP TTOU XFSZ"
	}
	sameAsDirect(t, "trap '' "+signals, "grep SigIgn /proc/self/status")
	sameAsDirect(t, "true", "grep SigIgn /proc/self/status")
	startShell(t, "trap '' "+signals+`; exec dlock run job -- sh -c "for s in `+signals+`; do kill -s \$s $$ \$PPID \$\$; done; exit 7"`).exits(7)
}
