package zookeeper

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/go-zookeeper/zk"
)

func TestTheACLOfNewNodes(t *testing.T) {
	digests := func(logins string) (acl []zk.ACL) {
		for login := range strings.FieldsSeq(logins) {
			user, password, _ := strings.Cut(login, ":")
			acl = append(acl, zk.DigestACL(zk.PermAll, user, password)...)
		}
		return acl
	}
	for _, c := range []struct {
		had    string
		prefix []zk.ACL
		want   string
	}{
		{"ann:1", digests("ann:1 admin:1"), "ann:1"},
		{"ann:1", digests("ann:1 ann:2"), "ann:1 ann:2"},
		{"ann:1 ann:2", digests("ann:1"), "ann:2 ann:1"},
		{"ann:1 ann:2", digests("ann:2"), "ann:2"},
		{"ann:1 bob:2", digests("ann:1"), "bob:2 ann:1"},
		{"ann:1 ann:2 ann:1", digests("ann:1"), "ann:1"},
		{"ann:1 ann:2 ann:3", zk.WorldACL(zk.PermAll), "ann:3 ann:2"},
		{"ann:1", []zk.ACL{{Perms: zk.PermRead, Scheme: "digest", ID: "ann:x"}}, "ann:1"},
	} {
		var l logins
		for login := range strings.FieldsSeq(c.had) {
			user, password, _ := strings.Cut(login, ":")
			if err := l.add(user, password); err != nil {
				t.Fatal(err)
			}
		}
		if l.inherit(slices.Clone(c.prefix)); !slices.Equal(l.acl(), digests(c.want)) {
			t.Errorf("after %s, under %v: %v, want the digests of %s", c.had, c.prefix, l.acl(), c.want)
		}
	}
}

func TestOldLoginsDoNotPileUp(t *testing.T) {
	var l logins
	for i := range 100 {
		if err := l.add("ann", strconv.Itoa(i)); err != nil {
			t.Fatal(err)
		}
	}
	if all := l.all(); len(all) != maxLogins || all[0].Password != "0" || all[maxLogins-1].Password != "99" {
		t.Errorf("%v are kept, want the first and the latest, %d in all", all, maxLogins)
	}
}
