package main

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

// startMeter reads some counters now, and again at end, which stores in s their
// growth for each grant in between.
func (l *load) startMeter(s sample, read func() (sample, error)) (end func() error) {
	before, early := read()
	from := l.grants.Load()
	return func() error {
		after, late := read()
		if grants := l.grants.Load() - from; grants > 0 {
			for m := range after {
				s[m] = (after[m] - before[m]) / float64(grants)
			}
		}
		return errors.Join(early, late)
	}
}

func readClient() (sample, error) {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	var usage syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return sample{allocs: float64(m.Mallocs), clientCPU: float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1000}, err
}

// cpuScript prints the server's user and system time, in Linux's ticks.
const (
	cpuScript = `read -r pid <pid && read -r stat <"/proc/$pid/stat" && set -- ${stat##*) } && echo $((${12} + ${13}))`
	cpuTick   = 10 * time.Millisecond
)

// readServer adds up the CPU time of all the servers.
func (t *trial) readServer() (sample, error) {
	if !t.servers.metered {
		return nil, nil
	}
	var ticks atomic.Int64
	var g errgroup.Group
	for _, node := range t.servers.Nodes {
		g.Go(func() error {
			out, err := node.Exec(t.ctx, "sh", "-c", cpuScript)
			if err != nil {
				return fmt.Errorf("reading a server's CPU time: %w", err)
			}
			n, err := strconv.ParseInt(out, 10, 64)
			ticks.Add(n)
			return err
		})
	}
	err := g.Wait()
	return sample{serverCPU: float64(ticks.Load() * cpuTick.Microseconds())}, err
}

// A footprint is what this process has alive.
type footprint struct{ heap, stacks, goroutines float64 }

// weigh takes the least of three looks, to see past a renewal.
func weigh() footprint {
	f := footprint{1 << 62, 1 << 62, 1 << 62}
	for range 3 {
		time.Sleep(100 * time.Millisecond)
		runtime.GC()
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		f = footprint{min(f.heap, float64(m.HeapAlloc)), min(f.stacks, float64(m.StackInuse)), min(f.goroutines, float64(runtime.NumGoroutine()))}
	}
	return f
}
