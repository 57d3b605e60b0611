package main

import (
	"database/sql"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestReplicasThatStartTogetherMigrateOnce(t *testing.T) {
	file := filepath.Join(t.TempDir(), "bank.db")
	var applied atomic.Int64
	var replicas sync.WaitGroup
	for range 8 {
		replicas.Go(func() {
			n, err := migrate(t.Context(), "mem://replicas", file)
			if applied.Add(int64(n)); err != nil {
				t.Error(err)
			}
		})
	}
	if replicas.Wait(); applied.Load() != 3 {
		t.Errorf("%d migrations were applied, want 3", applied.Load())
	}

	db, err := sql.Open("sqlite", file)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if err := convertToCents(t.Context(), db); err != nil { // as a replica would that had frozen
		t.Fatal(err)
	}
	var balance int
	if err := db.QueryRow(`SELECT balance FROM accounts`).Scan(&balance); err != nil || balance != 100_00 {
		t.Errorf("the balance is %d (%v), want 10000", balance, err)
	}
}
