// Package dlocktest is a lock store for the unit tests of code that locks. It runs
// in the process, and can lose a hold or be out of reach on demand.
//
// Its clients are real ones, with a TTL of 30 s and the usual time limits. Inside
// [testing/synctest], waiting for those costs no time.
package dlocktest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/memory"
	"github.com/dlock/dlock/internal/ability"
)

// lastUnlocks is how long the clean-up waits for goroutines that the end of the
// test's context has stopped.
const lastUnlocks = time.Second

// Store is the server of one test. It is safe for concurrent use.
type Store struct {
	t      testing.TB
	server server

	mu       sync.Mutex
	down     bool
	clients  []*dlock.Client
	cores    []ability.Core
	unlocked map[string]bool // by ID, the tickets that an outage has kept on the server
}

// New returns an empty store. At the test's clean-up it fails the test if a lock
// is still held, and closes the clients. With synctest, call it inside the bubble.
func New(t testing.TB) *Store {
	t.Helper()
	b, err := memory.New(memory.Options{})
	if err != nil {
		t.Fatalf("dlocktest: %v", err)
	}
	s := &Store{t: t, server: b.(server), unlocked: map[string]bool{}}
	t.Cleanup(s.cleanUp)
	return s
}

// Client returns a new client, as another process would have. The store meets any
// [dlock.Require], and ignores dialers, TLS and credentials, so that a test can pass
// the options of the real program.
func (s *Store) Client(opts ...dlock.Option) *dlock.Client {
	s.t.Helper()
	c, err := dlock.New(link{s}, opts...)
	if err != nil {
		s.t.Fatalf("dlocktest: %v", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clients = append(s.clients, c)
	return c
}

// Lose ends the holds of name with [dlock.ErrLost], and frees it for the next
// waiter. Their leases' contexts have ended when it returns.
func (s *Store) Lose(name string) {
	s.mu.Lock()
	cores := slices.Clone(s.cores)
	s.mu.Unlock()
	holders := s.holders(name)
	for _, core := range cores { // before the eviction, which lets the next holder in
		for _, e := range holders {
			core.Lose(e.ID)
		}
	}
	for _, e := range holders {
		_ = s.server.Evict(context.Background(), e) // memory cannot fail
	}
}

// Down begins an outage for every client. Lock waits through it, calls that must
// end by themselves return [dlock.ErrUnavailable], and holds are lost if it lasts
// until their deadline, 27 s after their last renewal.
func (s *Store) Down() { s.setDown(true) }

// Up ends the outage. The store has kept its data.
func (s *Store) Up() { s.setDown(false) }

func (s *Store) setDown(down bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.down = down
}

func (s *Store) holders(name string) []backend.Entry {
	entries, _ := s.server.Queue(context.Background(), name)
	return slices.DeleteFunc(entries, func(e backend.Entry) bool { return e.Status == backend.Waiting })
}

// held describes the holds that nobody has unlocked.
func (s *Store) held() (holds []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, err := range s.server.Names(context.Background()) {
		if err != nil {
			return []string{err.Error()}
		}
		for _, e := range s.holders(name) {
			if !s.unlocked[e.ID] {
				holds = append(holds, fmt.Sprintf("%q (%s)", name, e.Mode))
			}
		}
	}
	slices.Sort(holds)
	return holds
}

func (s *Store) cleanUp() {
	s.t.Helper()
	s.Up()
	holds := s.held()
	for end := time.Now().Add(lastUnlocks); holds != nil && time.Now().Before(end); holds = s.held() {
		time.Sleep(time.Millisecond)
	}
	if holds != nil {
		s.t.Errorf("dlocktest: still held at the end of the test: %s", strings.Join(holds, ", "))
	}
	s.mu.Lock()
	clients := s.clients
	s.mu.Unlock()
	for _, c := range clients {
		_ = c.Close() // a link's Close cannot fail
	}
}
