"""What each method is: groups, factor tables, arithmetics and the policies that change them."""
