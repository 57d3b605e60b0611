package main

import (
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// wallOffset is the number of seconds that clock_amd64.s adds to the wall clock.
var wallOffset atomic.Int64

// hookClock makes the runtime read every clock through clock_amd64.s.
func hookClock()

// Go reads the clock without libc, so libfaketime cannot move it. This follows
// libfaketime's file in its place. Without that variable, the server is plain etcd.
func init() {
	file := os.Getenv("FAKETIME_TIMESTAMP_FILE")
	if file == "" {
		return
	}
	follow := func() {
		text, _ := os.ReadFile(file) // no number, so the clock stays as it is
		if seconds, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64); err == nil {
			wallOffset.Store(int64(seconds))
		}
	}
	follow()
	hookClock()
	go func() {
		for range time.Tick(20 * time.Millisecond) {
			follow()
		}
	}()
}
