package conformance

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/dlock/dlock"
)

func exclusionCases() []testCase {
	return slices.Concat(
		testCase{name: "Processes", run: processesTakeTurns, turn: allCPU, extraTime: countTime}.only(writer),
		testCase{name: "Conflicts", run: conflicts}.only(writer),
		testCase{name: "ReadersShare", run: readersShare}.only(reader),
		testCase{name: "Writers", run: writersTakeTurns}.only(writer),
		testCase{name: "ReadersAndWriters", run: readersAndWritersTakeTurns}.only(writer),
	)
}

const (
	processes  = 8
	increments = 200
	countTime  = 3 * time.Minute
)

func processesTakeTurns(e *env) {
	e.needProcesses()
	dir, err := os.MkdirTemp("", "dlock-conformance-")
	e.must(err, "making a folder")
	e.cleanup(func() { _ = os.RemoveAll(dir) })
	file := filepath.Join(dir, "count")
	e.must(os.WriteFile(file, []byte("0"), 0o600), "writing the shared file")

	var children [processes]*process
	e.together(processes, func(i int) { children[i] = e.process() })
	e.together(processes, func(i int) { children[i].expect(message{Verb: verbCount, Text: file}, "", countTime) })
	total, err := readNumber(file)
	e.must(err, "reading the shared file")
	if total != processes*increments {
		e.fatalf("%d processes each added 1 to a file %d times, and it ends at %d", processes, increments, total)
	}
}

// conflicts holds within one client as it does between two.
func conflicts(e *env) {
	a, b := e.client(), e.client()
	for _, write := range []dlock.Locker{a.writer(), a.RWMutex(lockName)} {
		lease := e.lock(write)
		for _, p := range []*peer{a, b} {
			e.busy(p.writer())
			e.busy(p.RWMutex(lockName))
			e.busy(p.reader())
		}
		e.unlock(lease)
	}
	lease := e.lock(a.reader())
	for _, p := range []*peer{a, b} {
		e.busy(p.writer())
		e.busy(p.RWMutex(lockName))
	}
	e.unlock(lease)
	e.free(b)
}

func readersShare(e *env) {
	a, b, c := e.client(), e.client(), e.client()
	first, second := e.lock(a.reader()), e.lock(a.reader())
	third, err := e.try(e.ctx, b.reader())
	e.must(err, "TryRLock beside readers")
	waiter := c.queue(c.writer())
	for _, lease := range []*dlock.Lease{second, third, first} {
		waiter.blocked()
		e.unlock(lease)
	}
	waiter.granted(prompt)
}

// A room is what a lock guards. It fails the case if the wrong holders meet in
// it, or if their tokens fall.
type room struct {
	e *env

	mu               sync.Mutex
	readers, writers int
	highest, written int64 // of all tokens, and of write tokens
}

func (r *room) visit(lease *dlock.Lease, write bool) {
	r.enter(lease.Token(), write)
	r.e.sleep(2 * time.Millisecond)
	r.e.held(lease)
	r.mu.Lock()
	defer r.mu.Unlock()
	if write {
		r.writers--
	} else {
		r.readers--
	}
}

func (r *room) enter(token int64, write bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.writers > 0 || write && r.readers > 0:
		r.e.fatalf("a holder (write: %t) came in beside %d writers and %d readers", write, r.writers, r.readers)
	case write && token <= r.highest:
		r.e.fatalf("a write hold has the token %d after a hold with %d", token, r.highest)
	case token < r.written:
		r.e.fatalf("a read hold has the token %d after a write hold with %d", token, r.written)
	case write:
		r.writers++
		r.written = token
	default:
		r.readers++
	}
	r.highest = max(r.highest, token)
}

// contend has two goroutines on each of three clients share one lock value.
func contend(e *env, writes func(worker, round int) bool) {
	var locks []*dlock.RWMutex
	for range 3 {
		locks = append(locks, e.client().RWMutex(lockName))
	}
	r := &room{e: e}
	e.together(2*len(locks), func(worker int) {
		for round := range 8 {
			m := locks[worker%len(locks)]
			l, write := m.RLocker(), writes(worker, round)
			if write {
				l = m
			}
			lease := e.start(e.ctx, l).granted(e.recovery())
			r.visit(lease, write)
			e.unlock(lease)
		}
	})
}

func writersTakeTurns(e *env) { contend(e, func(int, int) bool { return true }) }

func readersAndWritersTakeTurns(e *env) {
	contend(e, func(worker, round int) bool { return (worker+round)%3 == 0 })
}
