package lab

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all" // every set-up's backend
)

const jobVariable = "DLOCK_LAB_JOB"

// glance is how often a worker asks its lease whether it still holds.
const glance = 10 * time.Millisecond

// A job is all that a worker knows.
type job struct {
	Worker, URL, Ledger, Name string
	// Routes maps each server's addresses to this worker's proxy for it.
	Routes map[string]string
}

// A step is a point in the worker's program where it waits for the lab.
type step byte

const (
	stepLock step = iota + 1
	stepCheck
	stepWrite
	stepUnlock
)

// ServeWorker does a worker's job and exits, if the lab started this process.
// A program that calls [Run] must call it first.
func ServeWorker() {
	encoded := os.Getenv(jobVariable)
	if encoded == "" {
		return
	}
	w := &worker{steps: make(chan step, 16)}
	if err := json.Unmarshal([]byte(encoded), &w.job); err != nil {
		log.Fatal(err)
	}
	go w.obey()
	if err := w.work(context.Background()); err != nil {
		log.Fatal(err)
	}
	select {} // the client goes on releasing until the lab ends the process
}

type worker struct {
	job
	steps   chan step
	allowed step
	out     sync.Mutex
}

// work is what a careful application does: lock, read, check the lease, write.
func (w *worker) work(ctx context.Context) error {
	client, err := dlock.Open(ctx, w.URL, dlock.WithDialer(w.dial))
	if err != nil {
		return err
	}
	// A first lock shows that the set-up works, and waits out a restart guard.
	warm, err := client.Mutex(w.Name + w.Worker).Lock(ctx)
	if err != nil {
		return err
	}
	if err := warm.Unlock(); err != nil {
		return err
	}
	books := dialLedger(w.Ledger)
	w.emit(Event{Micros: now(), What: ready, Declares: client.Guarantees()})

	w.await(stepLock)
	w.emit(Event{Micros: now(), What: asked})
	held, err := client.Mutex(w.Name).Lock(ctx)
	if err != nil {
		return err
	}
	w.emit(Event{Micros: now(), What: granted, Token: held.Token()})
	stopWatching := w.watch(held)

	covered, err := books.read(ctx, w.Name, held.Token())
	if err != nil {
		return err
	}
	w.emit(Event{Micros: now(), What: read})

	w.await(stepCheck)
	if at := now(); held.Err() == nil && len(covered) > 0 {
		w.emit(Event{Micros: at, What: checked})
		w.await(stepWrite)
		at = now()
		refused, err := books.debit(ctx, w.Name, covered, held.Token(), w.Worker)
		if err != nil {
			return err
		}
		w.emit(Event{Micros: at, What: wrote, Note: strings.Join(refused, " ")})
	} else {
		w.emit(Event{Micros: at, What: declined})
	}

	w.await(stepUnlock)
	stopWatching()
	_ = held.Unlock() // the watch has reported any loss
	w.emit(Event{Micros: now(), What: done})
	return nil
}

// watch reports renewals, and the last instant at which the lease said that it
// was held. It reads the clock before it asks, so a stall cannot stretch a belief.
func (w *worker) watch(held *dlock.Lease) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	last, until := now(), held.ValidUntil()
	wg.Go(func() {
		lost := poll(ctx, func() bool {
			at := now()
			if held.Err() != nil {
				return true
			}
			last = at
			if next := held.ValidUntil(); next.After(until) {
				until = next
				w.emit(Event{Micros: at, What: renewed})
			}
			return false
		})
		w.emit(Event{Micros: last, What: believed})
		if lost {
			w.emit(Event{Micros: now(), What: told})
		}
	})
	return func() { cancel(); wg.Wait() }
}

// obey passes on the lab's steps, and ends the process when the lab is gone.
func (w *worker) obey() {
	for in := bufio.NewReader(os.Stdin); ; {
		b, err := in.ReadByte()
		if err != nil {
			log.Fatal("the lab is gone")
		}
		w.steps <- step(b)
	}
}

func (w *worker) await(s step) {
	for w.allowed < s {
		w.allowed = <-w.steps
	}
}

func (w *worker) emit(e Event) {
	e.Who = w.Worker
	w.out.Lock()
	err := json.NewEncoder(os.Stdout).Encode(e)
	w.out.Unlock()
	if err != nil {
		log.Fatal(err)
	}
}

func (w *worker) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	proxy, ok := w.Routes[addr]
	if !ok {
		return nil, fmt.Errorf("%s is not one of the set-up's servers", addr)
	}
	return new(net.Dialer).DialContext(ctx, network, proxy)
}

// now reads the monotonic clock that all processes share, in microseconds.
func now() int64 {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts) // fails only for an unknown clock
	return ts.Nano() / 1000
}
