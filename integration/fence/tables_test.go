package fence_test

import (
	"crypto/rand"
	"database/sql"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/fence"
)

func TestNamesAndKeysAreText(t *testing.T) {
	var long string // random, so that no index can compress it
	for len(long) < 1023 {
		long += rand.Text()
	}
	names := []string{"a", "A", "a ", "a\x00", "a\x00b", "\x00", "á", "a\u0301", "😀", "😁", "1", "01", "1.0", `\x61`, "%", "?", "$1",
		"'; DROP TABLE accounts; --", long[:1023] + "a", long[:1023] + "b"}
	onEach(t, func(b *bank) {
		var leases []*dlock.Lease
		for _, name := range names {
			leases = append(leases, b.hold(b.locks.Mutex(name)))
			b.wantOnce(name, name, name, false)
		}
		// Tokens fall along the way, so two names that shared a row would make one stale.
		for i := len(names) - 1; i >= 0; i-- {
			b.must(b.fence.Tx(b.ctx, leases[i], nothing))
			b.wantOnce(names[i], "other", names[i], true)
		}
		if got := b.number(`SELECT count(*) FROM dlock_tokens`); got != len(names) {
			b.Errorf("%d names have %d rows", len(names), got)
		}
	})
}

func TestTablePrefixesAreText(t *testing.T) {
	onEach(t, func(b *bank) {
		lease := b.hold(b.locks.Mutex("a"))
		for _, prefix := range []string{"", `"; DROP TABLE accounts; --`, "`'\\ ?$1 é.", "dlock_tokens NOW_MS", strings.Repeat("x", 56)} {
			b.fence = fence.New(b.db, b.dialect, fence.TablePrefix(prefix), fence.Isolation(b.isolation))
			b.must(b.fence.Migrate(b.ctx))
			b.must(b.fence.Tx(b.ctx, lease, nothing))
			b.wantOnce("k", prefix, prefix, false)
			_, err := b.fence.Purge(b.ctx)
			b.must(err)
		}
		b.wantBalance(95)
	})
}

func TestMigrate(t *testing.T) {
	onEach(t, func(b *bank) {
		b.fence = fence.New(b.db, b.dialect, fence.TablePrefix("new_"))
		b.together(func(int) error { return b.fence.Migrate(b.ctx) })

		resume := b.pause(func(stop func()) error {
			_, err := b.fence.Once(b.ctx, "k", func(*sql.Tx) ([]byte, error) { stop(); return []byte("v"), nil })
			return err
		})
		b.must(b.fence.Migrate(b.ctx)) // a process that starts does not wait for one that is at work
		b.must(resume())
		b.wantOnce("k", "other", "v", true)

		b.exec(`CREATE TABLE app_tokens (id INT)`)
		err := fence.New(b.db, b.dialect, fence.TablePrefix("app_")).Migrate(b.ctx)
		if err == nil || !strings.Contains(err.Error(), "app_tokens") {
			b.Errorf("with another table in the way, Migrate returned %v", err)
		}
	})
}

// MariaDB counts only the rows that changed, so a valid holder could look stale.
func TestTheContractsUpdate(t *testing.T) {
	page, err := os.ReadFile("../../docs/contract.md")
	if err != nil {
		t.Fatal(err)
	}
	update := regexp.MustCompile(`(?m)^UPDATE accounts .*;$`).FindString(string(page))
	onEach(t, func(b *bank) {
		b.exec(`ALTER TABLE accounts ADD token BIGINT NOT NULL DEFAULT 0`)
		b.exec(`ALTER TABLE accounts ADD version BIGINT NOT NULL DEFAULT 0`)
		for _, step := range []struct {
			amount, token string
			rows          int64
		}{{"10", "5", 1}, {"0", "5", 1}, {"10", "4", 0}, {"10", "6", 1}} {
			result, err := b.db.ExecContext(b.ctx, strings.NewReplacer("$1", step.amount, "$2", step.token, "$3", "1").Replace(update))
			b.must(err)
			if rows, _ := result.RowsAffected(); rows != step.rows {
				b.Errorf("a debit of %s with token %s affected %d rows, want %d", step.amount, step.token, rows, step.rows)
			}
		}
		b.wantBalance(80)
	})
}
