package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/dlock/dlock/dlocktest"
)

func post(t *testing.T, p *payments, want int) {
	t.Helper()
	r, w := httptest.NewRequest(http.MethodPost, "/charges?cents=250", nil), httptest.NewRecorder()
	r.Header = http.Header{"X-User": {"ann"}, "Idempotency-Key": {"order-1"}}
	if p.handler().ServeHTTP(w, r); w.Code != want {
		t.Errorf("got %d %s, want %d", w.Code, w.Body, want)
	}
}

// Each case spoils the first try at a charge, which is then retried twice.
func TestAChargeIsMadeOnce(t *testing.T) {
	for name, c := range map[string]struct {
		before func(*dlocktest.Store) (mend func())
		during func(context.Context, *dlocktest.Store) error // in the bank, before it charges
		first  int
	}{
		"nothing goes wrong": {first: http.StatusCreated},
		"the store is down": {
			before: func(s *dlocktest.Store) func() { s.Down(); return s.Up },
			first:  http.StatusServiceUnavailable,
		},
		"a rival has the account": {
			before: func(s *dlocktest.Store) func() {
				rival, _ := s.Client().Mutex("account:ann").Lock(context.Background())
				return func() { _ = rival.Unlock() }
			},
			first: http.StatusServiceUnavailable,
		},
		"the lock is lost before the charge": {
			during: func(ctx context.Context, s *dlocktest.Store) error { s.Lose("account:ann"); return ctx.Err() },
			first:  http.StatusServiceUnavailable,
		},
		"the lock is lost too late to stop the charge": {
			during: func(_ context.Context, s *dlocktest.Store) error { s.Lose("account:ann"); return nil },
			first:  http.StatusCreated,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store := dlocktest.New(t)
				var done []string // the account's lock guards it
				p := &payments{locks: store.Client(), bank: func(ctx context.Context, action string, _ charge) error {
					if during := c.during; during != nil {
						c.during = nil
						if err := during(ctx, store); err != nil {
							return err
						}
					}
					done = append(done, action)
					return nil
				}}
				mend := func() {}
				if c.before != nil {
					mend = c.before(store)
				}
				post(t, p, c.first)
				mend()
				post(t, p, http.StatusCreated)
				post(t, p, http.StatusCreated)
				if err := p.awaitReceipts(t.Context()); err != nil || !slices.Equal(done, []string{"charge", "receipt"}) {
					t.Errorf("the bank did %q (%v), want one charge and then its receipt", done, err)
				}
			})
		})
	}
}

func TestTheLogNamesAStuckHoldThatCanThenBeBroken(t *testing.T) {
	var log strings.Builder
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		p := &payments{locks: store.Client(), bank: func(context.Context, string, charge) error { return nil }}
		stuck, err := store.Client().Mutex("account:ann").Lock(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		post(t, p, http.StatusServiceUnavailable)
		if !strings.Contains(log.String(), fmt.Sprintf("token %d,", stuck.Token())) {
			t.Errorf("the log does not name the token %d: %s", stuck.Token(), &log)
		}

		if err := store.Client().BreakToken(t.Context(), "account:ann", stuck.Token()); err != nil {
			t.Fatal(err)
		}
		post(t, p, http.StatusCreated)
		if err := p.awaitReceipts(t.Context()); err != nil {
			t.Error(err)
		}
	})
}
