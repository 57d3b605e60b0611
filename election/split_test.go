package election_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/memory"
	"github.com/dlock/dlock/election"
)

// A splitStore shows two holders until it has settled, as RedLock can with a node down.
type splitStore struct {
	backend.Backend
	backend.Inspector
	backend.Watcher
	settled time.Time
}

func (s splitStore) Queue(context.Context, string) ([]backend.Entry, error) {
	holder := func(label string, token int64) backend.Entry {
		return backend.Entry{Ticket: backend.Ticket{Mode: backend.Write, Owner: backend.Owner{Label: label}}, Status: backend.Held, Token: token}
	}
	if time.Now().Before(s.settled) {
		return []backend.Entry{holder("loser", 1), holder("winner", 2)}, nil
	}
	return []backend.Entry{holder("winner", 2)}, nil
}

func TestNobodyLeadsOnASplitVote(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, err := memory.New(memory.Options{})
		if err != nil {
			t.Fatal(err)
		}
		c, err := dlock.New(splitStore{b, b.(backend.Inspector), b.(backend.Watcher), time.Now().Add(3 * time.Second)})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		if term, err := election.Leader(t.Context(), c, "a"); !errors.Is(err, dlock.ErrUnavailable) {
			t.Errorf("Leader = %v, %v", term, err)
		}
		for term, err := range election.Observe(t.Context(), c, "a") {
			if term.Value != "winner" {
				t.Errorf("Observe gives %v, %v", term, err)
			}
			break
		}
	})
}
