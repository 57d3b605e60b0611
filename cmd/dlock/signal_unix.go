//go:build unix

package main

import (
	"os"
	"os/signal"
	"syscall"
	"time"
)

// keepIgnored ignores again the signals that were ignored when the process
// started. The Go runtime has put its own handler on most of them, which exec
// would turn into the default action for the command.
func keepIgnored() {
	for s := syscall.Signal(1); s < 32; s++ {
		// dlock and the runtime need these three, whose default is to do nothing anyway.
		if ignoredAtStart(s) && s != syscall.SIGCHLD && s != syscall.SIGCONT && s != syscall.SIGURG {
			signal.Ignore(s)
		}
	}
}

func cancels(s os.Signal) bool {
	return s == syscall.SIGINT || s == syscall.SIGTERM || s == syscall.SIGQUIT
}

// raise makes dlock die of an INT, as the command did: a shell that sees a mere
// exit code takes the Ctrl-C as handled, and goes on with its script.
func (i *interruption) raise() {
	if i.signal != syscall.SIGINT || signal.Ignored(syscall.SIGINT) {
		return
	}
	signal.Reset(syscall.SIGINT)
	target := os.Getpid()
	if i.typed {
		target = 0
	}
	_ = syscall.Kill(target, syscall.SIGINT)
	time.Sleep(time.Second) // another thread may be the one to get it
}
