package main

import (
	"errors"
	"testing"
)

func Example() {
	main()
	// Output:
	// the first worker sees 100 and freezes
	// the second worker debits 100
	// the first wakes up and debits 30: the database has seen a newer token
	// the balance is 0
}

func TestANewHoldersReadShutsOutTheLast(t *testing.T) {
	ctx := t.Context()
	db, err := openBank(ctx)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	for token := range int64(2) {
		if _, err := read(ctx, db, 42, token+1); err != nil {
			t.Fatal(err)
		}
	}
	if err := write(ctx, db, 42, 0, 1); !errors.Is(err, errStale) {
		t.Errorf("a stale write: got %v", err)
	}
	if _, err := read(ctx, db, 42, 1); !errors.Is(err, errStale) {
		t.Errorf("a stale read: got %v", err)
	}
	if err := debit(ctx, db, 42, 0, 2); err != nil {
		t.Errorf("a valid holder that writes the same values: got %v", err)
	}
	if err := debit(ctx, db, 42, 101, 2); !errors.Is(err, errFunds) {
		t.Errorf("an overdraft: got %v", err)
	}
}
